//! The driver and its contexts. Its library is loaded at run time, by cudarc.
//!
//! Every call binds its context first, so any thread may make it.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::{fmt, io, ptr};

use cudarc::driver::sys::{self, CUresult};
use serde::{Deserialize, Serialize};

/// The oldest driver that can compile `kernels.ptx`.
const OLDEST_DRIVER: i32 = 12010;

/// Calls the driver in a context, and turns its status into an error that names the call.
macro_rules! call {
    ($context:expr, $function:ident($($argument:expr),*)) => {
        $context
            .enter(|| cudarc::driver::sys::$function($($argument),*))
            .and_then(|status| $crate::cuda::driver::check(stringify!($function), status))
    };
}
pub(super) use call;

pub(super) fn check(function: &str, status: CUresult) -> io::Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = c"an unknown error".as_ptr();
    // SAFETY: the driver sets the pointer to a static string, or to null.
    let text = unsafe {
        sys::cuGetErrorString(status, &mut text);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
    };
    Err(io::Error::other(format!("{function}: {}", text.unwrap_or_default())))
}

/// Names a GPU to every process, however each numbers the visible ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uuid([u8; 16]);

/// As `nvidia-smi -L` prints it.
impl fmt::Display for Uuid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("GPU")?;
        self.0.iter().enumerate().try_for_each(|(at, byte)| {
            write!(formatter, "{}{byte:02x}", if [0, 4, 6, 8, 10].contains(&at) { "-" } else { "" })
        })
    }
}

/// The primary context of one GPU, which is the one that PyTorch uses. It lasts as long as the process.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    handle: usize,
    pub(super) ordinal: i32,
}

impl Context {
    /// The GPU with this number among the visible ones. The error is one sentence for the user.
    pub fn open(ordinal: usize) -> io::Result<Self> {
        let ordinal = checked(ordinal)?;
        let (device, mut mode, mut handle) = (device_at(ordinal)?, 0, ptr::null_mut());
        let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE;
        // SAFETY: it writes to a local.
        check("cuDeviceGetAttribute", unsafe { sys::cuDeviceGetAttribute(&mut mode, attribute, device) })?;
        if mode != sys::CUcomputemode::CU_COMPUTEMODE_DEFAULT as i32 {
            let gpu = uuid_of(ordinal)?;
            return Err(refuse(format!(
                "GPUs that a trainer and its sidecar can both use, but {gpu} is not in the default compute mode; \
                 run nvidia-smi -i {gpu} -c DEFAULT on its machine"
            )));
        }
        // SAFETY: as above.
        check("cuDevicePrimaryCtxRetain", unsafe { sys::cuDevicePrimaryCtxRetain(&mut handle, device) })?;
        Ok(Self { handle: handle.expose_provenance(), ordinal })
    }

    /// Makes it the calling thread's context.
    pub fn bind(self) -> io::Result<()> {
        // SAFETY: the context is retained for good.
        check("cuCtxSetCurrent", unsafe {
            sys::cuCtxSetCurrent(ptr::with_exposed_provenance_mut(self.handle))
        })
    }

    /// Makes a call in it. Another stream may be capturing a graph, which in the thread's usual mode would make a
    /// wait, a query or an allocation fail, and spoil the capture.
    pub(super) fn enter(self, call: impl FnOnce() -> CUresult) -> io::Result<CUresult> {
        self.bind()?;
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let mut swap = || {
            // SAFETY: it swaps a local with the thread's mode.
            let status = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
            check("cuThreadExchangeStreamCaptureMode", status)
        };
        swap()?;
        let status = call();
        swap().map(|()| status)
    }

    /// How much of the GPU's memory no process has taken.
    pub fn free_bytes(self) -> io::Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes to locals.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free)
    }
}

/// The GPU with this number among the visible ones. This makes no context.
pub fn uuid(ordinal: usize) -> io::Result<Uuid> {
    uuid_of(checked(ordinal)?)
}

/// The number that a trainer has for its sidecar's GPU. This makes no context.
pub fn find(gpu: Uuid) -> io::Result<usize> {
    let visible = (0..count_gpus()?).map(uuid_of).collect::<io::Result<Vec<_>>>()?;
    visible.iter().position(|&uuid| uuid == gpu).ok_or_else(|| {
        refuse(format!(
            "a trainer to see its sidecar's GPU, but {gpu} is not among the {} that this one sees; \
             leave it in the trainer's CUDA_VISIBLE_DEVICES",
            visible.len()
        ))
    })
}

fn checked(ordinal: usize) -> io::Result<i32> {
    let count = count_gpus()?;
    i32::try_from(ordinal).ok().filter(|&ordinal| ordinal < count).ok_or_else(|| {
        refuse(format!("a GPU for each rank, but this pod sees {count}, and none for local rank {ordinal}"))
    })
}

fn refuse(why: String) -> io::Error {
    io::Error::other(format!("device: cuda needs {why}"))
}

/// Loads and starts the driver, which every other call needs.
fn count_gpus() -> io::Result<i32> {
    let (mut version, mut count) = (0, 0);
    // SAFETY: this loads NVIDIA's library, without which cudarc would panic. The rest write to locals.
    unsafe {
        if !sys::is_culib_present() {
            return Err(refuse(
                "the NVIDIA driver, but libcuda.so.1 is not here; run on a GPU, or set device: cpu".into(),
            ));
        }
        check("cuDriverGetVersion", sys::cuDriverGetVersion(&mut version))?;
        if version < OLDEST_DRIVER {
            let found = format!("{}.{}", version / 1000, version % 1000 / 10);
            return Err(refuse(format!("a driver for CUDA 12.1 or newer, but this one is for {found}")));
        }
        match sys::cuInit(0) {
            CUresult::CUDA_ERROR_NO_DEVICE => {}
            status => check("cuInit", status)
                .and_then(|()| check("cuDeviceGetCount", sys::cuDeviceGetCount(&mut count)))
                .map_err(|error| refuse(format!("a driver that works, but {error}")))?,
        }
    }
    Ok(count)
}

fn device_at(ordinal: i32) -> io::Result<sys::CUdevice> {
    let mut device = 0;
    // SAFETY: it writes to a local.
    check("cuDeviceGet", unsafe { sys::cuDeviceGet(&mut device, ordinal) }).map(|()| device)
}

fn uuid_of(ordinal: i32) -> io::Result<Uuid> {
    let (device, mut uuid) = (device_at(ordinal)?, sys::CUuuid { bytes: [0; 16] });
    // SAFETY: it writes to a local. This version tells the instances of a divided GPU apart.
    check("cuDeviceGetUuid", unsafe { sys::cuDeviceGetUuid_v2(&mut uuid, device) })?;
    Ok(Uuid(bytemuck::cast(uuid.bytes)))
}
