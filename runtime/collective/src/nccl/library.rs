//! The calls of `nccl.h`, in the copy of the library that PyTorch has loaded.
//!
//! cudarc's bindings look for the library under other names than the only one in PyTorch's wheels.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;
use std::{io, ptr};

use libloading::Library;
use shardkeep_core::{CollectiveOp, Dtype, Pattern};
use shardkeep_device::cuda::{Memory, StreamHandle};
use shardkeep_device::{Array, Rights};

pub(super) const ID_BYTES: usize = 128;

const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const SUM: c_int = 0;
const UNDEFINED: c_int = c_int::MIN;

/// 2.17, whose `ncclConfig_t` [`Config`] is. Later versions give their further fields defaults.
const OLDEST_VERSION: c_int = 21700;

/// Few enough that the user's own NCCL kernels, and compute, always find room beside ours.
const MAX_BLOCKS: c_int = 32;

#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; ID_BYTES]);

#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
}

type Handle = *mut c_void;

/// Declares [`Nccl`] with one field for each function.
macro_rules! functions {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Nccl {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
            _library: Library,
        }

        fn load() -> Result<Nccl, libloading::Error> {
            // SAFETY: the types are those of `nccl.h`, and the library stays loaded beside its functions.
            unsafe {
                let library = Library::new("libnccl.so.2")?;
                Ok(Nccl { $($name: *library.get(stringify!($name))?,)* _library: library })
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(Handle) -> *const c_char;
    ncclGetUniqueId(*mut Id) -> c_int;
    ncclCommInitRankConfig(*mut Handle, c_int, Id, c_int, *mut Config) -> c_int;
    ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
    ncclCommAbort(Handle) -> c_int;
    ncclAllGather(Handle, Handle, usize, c_int, Handle, Handle) -> c_int;
    ncclReduceScatter(Handle, Handle, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclBroadcast(Handle, Handle, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclReduce(Handle, Handle, usize, c_int, c_int, c_int, Handle, Handle) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclSend(Handle, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclRecv(Handle, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclAllReduce(Handle, Handle, usize, c_int, c_int, Handle, Handle) -> c_int;
}

fn nccl() -> io::Result<&'static Nccl> {
    static NCCL: LazyLock<Option<Nccl>> = LazyLock::new(|| {
        let (nccl, mut version) = (load().ok()?, 0);
        // SAFETY: it writes to a local.
        unsafe { (nccl.ncclGetVersion)(&mut version) };
        (version >= OLDEST_VERSION).then_some(nccl)
    });
    let missing =
        "there is no libnccl.so.2 of version 2.17 or newer; use a build of PyTorch that comes with one";
    NCCL.as_ref().ok_or_else(|| io::Error::other(missing))
}

impl Nccl {
    /// Says whether the call has ended.
    fn check(&self, status: c_int) -> io::Result<bool> {
        if let SUCCESS | IN_PROGRESS = status {
            return Ok(status == SUCCESS);
        }
        // SAFETY: both give strings that outlive this call. The second takes no communicator.
        let [what, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(io::Error::other(format!("{what}. {detail}").trim_end().to_owned()))
    }
}

/// A new id. This process listens under it until every member has joined.
pub(super) fn mint() -> io::Result<Vec<u8>> {
    let (nccl, mut id) = (nccl()?, Id([0; ID_BYTES]));
    // SAFETY: it writes to a local.
    nccl.check(unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
    Ok(id.0.into())
}

/// A non-blocking communicator: no call may follow another until it [is ready](Self::is_ready). Dropping aborts it.
pub(super) struct Communicator {
    nccl: &'static Nccl,
    handle: Handle,
}

// SAFETY: NCCL lets any thread use a communicator, one thread at a time.
unsafe impl Send for Communicator {}

impl Communicator {
    pub fn join(id: &[u8], size: usize, member: usize) -> io::Result<Self> {
        let id = Id(id.try_into().map_err(io::Error::other)?);
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: OLDEST_VERSION as c_uint,
            blocking: 0,
            cga_cluster_size: UNDEFINED,
            min_ctas: UNDEFINED,
            max_ctas: MAX_BLOCKS,
            net_name: ptr::null(),
        };
        let mut new = Self { nccl: nccl()?, handle: ptr::null_mut() };
        // SAFETY: it reads and writes locals, and keeps no pointer to them.
        let status = unsafe {
            (new.nccl.ncclCommInitRankConfig)(
                &mut new.handle,
                size as c_int,
                id,
                member as c_int,
                &mut config,
            )
        };
        new.nccl.check(status).map(|_| new)
    }

    pub fn is_ready(&self) -> io::Result<bool> {
        let mut status = SUCCESS;
        // SAFETY: the communicator lives until it is dropped.
        self.nccl.check(unsafe { (self.nccl.ncclCommGetAsyncError)(self.handle, &mut status) })?;
        self.nccl.check(status)
    }

    /// `array` and `stream` must stay until the stream is done, or the communicator is dropped.
    pub fn launch(&self, op: &CollectiveOp, array: &Array<Memory>, stream: StreamHandle) -> io::Result<()> {
        let (CollectiveOp { pattern, ranks, member, owner, .. }, dtype) = (op, array.dtype);
        let (count, address) = (array.range.len(), array.address(Rights::Write)? as usize);
        let part = count / ranks.len();
        if *member >= ranks.len()
            || (owner.is_none() && *pattern != Pattern::AllReduce && part * ranks.len() != count)
        {
            return Err(io::Error::other("the parts of a collective are not equal"));
        }
        let [all, own, stream] = [address, address + member * part * dtype.bytes(), stream.0]
            .map(ptr::with_exposed_provenance_mut);
        let (Self { nccl, handle }, dtype) = (self, code(dtype));
        let handle = *handle;
        // SAFETY: the addresses were checked, and are the ones that NCCL takes for a call in place.
        let status = unsafe {
            match (pattern, owner.map(|owner| owner as c_int)) {
                (Pattern::Gather, None) => (nccl.ncclAllGather)(own, all, part, dtype, handle, stream),
                (Pattern::Gather, Some(root)) => {
                    (nccl.ncclBroadcast)(all, all, count, dtype, root, handle, stream)
                }
                (Pattern::Reduce, None) => {
                    (nccl.ncclReduceScatter)(all, own, part, dtype, SUM, handle, stream)
                }
                (Pattern::Reduce, Some(root)) => {
                    (nccl.ncclReduce)(all, all, count, dtype, SUM, root, handle, stream)
                }
                (Pattern::AllReduce, _) => (nccl.ncclAllReduce)(all, all, count, dtype, SUM, handle, stream),
            }
        };
        nccl.check(status).map(drop)
    }

    /// The same for copies to and from members, which run side by side.
    pub fn send_and_receive(&self, sends: Peers, receives: Peers, stream: StreamHandle) -> io::Result<()> {
        let (nccl, stream) = (self.nccl, ptr::with_exposed_provenance_mut(stream.0));
        let sends = sends.iter().map(|peer| (nccl.ncclSend, Rights::Read, peer));
        let mut calls = sends.chain(receives.iter().map(|peer| (nccl.ncclRecv, Rights::Write, peer)));
        // SAFETY: it takes no arguments.
        nccl.check(unsafe { (nccl.ncclGroupStart)() })?;
        let queued = calls.try_for_each(|(call, rights, (member, array))| {
            let address = ptr::with_exposed_provenance_mut(array.address(rights)? as usize);
            // SAFETY: the address was checked.
            let status = unsafe {
                call(address, array.range.len(), code(array.dtype), *member as c_int, self.handle, stream)
            };
            nccl.check(status).map(drop)
        });
        // SAFETY: it ends the group above.
        queued.and(nccl.check(unsafe { (nccl.ncclGroupEnd)() }).map(drop))
    }
}

/// Members of a communicator, each with an array.
type Peers = Vec<(usize, Array<Memory>)>;

fn code(dtype: Dtype) -> c_int {
    match dtype {
        Dtype::Fp16 => 6,
        Dtype::Fp32 => 7,
        Dtype::Bf16 => 9,
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: only this thread uses it, and nothing does after this. NCCL ignores a null one.
        unsafe { (self.nccl.ncclCommAbort)(self.handle) };
    }
}
