//! What only the driver of `tests/cuda` can show: how often the device calls it, and that it catches what it should.
#![allow(unsafe_code)]

use std::process::Command;
use std::sync::Arc;
use std::{env, ptr, thread};

use cudarc::driver::sys;
use shardkeep_core::Dtype;
use shardkeep_device::cuda::{self, Context, Event, Importer, Memory};
use shardkeep_device::{Array, Device, Rights};

use crate::arrays::Probe;
use crate::counts::Counts;
use crate::{cuda, host_like};

/// Runs `body` in a process of its own, which has its own counts and may abort. Gives that one's errors.
fn alone(variables: &[(&str, &str)], body: impl FnOnce()) -> Result<(), String> {
    if env::var_os("IS_ALONE").is_some() {
        body();
        std::process::exit(0);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", "--ignored", "--nocapture", thread::current().name().unwrap()]);
    let output = command.env("IS_ALONE", "1").envs(variables.iter().copied()).output().unwrap();
    output.status.success().then_some(()).ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn any_number_of_norms_take_one_launch_and_one_wait_that_does_not_spin() {
    alone(&[], || {
        let cuda = cuda();
        let arrays: Vec<_> = (1..50).map(|length| cuda.array(Dtype::Bf16, &vec![1.0; length])).collect();
        let before = Counts::own();
        cuda.squared_norms(&arrays).unwrap();
        let counts = Counts::own().since(&before);
        let names =
            ["launches", "launch:squares", "waits", "copies_to_host", "bytes_to_host", "kernel_loads"];
        assert_eq!(names.map(|name| counts.get(name)), [1, 1, 1, 1, 8 * 49, 0]);
        assert_eq!(Counts::own().get("spinning_waits"), 0);
    })
    .unwrap();
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn a_missing_wait_for_a_writer_or_a_reader_is_caught_in_any_order() {
    let body = || {
        let (producer, consumer) = (cuda(), cuda());
        let (block, sum) = (producer.array(Dtype::Fp32, &[1.0]), consumer.array(Dtype::Fp32, &[0.0]));
        let event = Event::new(producer.context()).unwrap();
        let before = Counts::own();
        for _ in 0..8 {
            producer.scale(&block, 2.0).unwrap();
            event.record(producer.stream()).and_then(|()| event.hold(consumer.stream())).unwrap();
            consumer.combine(&sum, &block, 1.0).unwrap();
            event.record(consumer.stream()).and_then(|()| event.hold(producer.stream())).unwrap();
        }
        let counts = Counts::own().since(&before);
        assert_eq!((counts.stream_waits().collect::<Vec<_>>(), counts.get("waits")), (vec!["1<4", "4<1"], 0));
        assert_eq!(consumer.values(&sum), [510.0], "a wrong sum");
    };
    for seed in ["0", "1", "2"] {
        alone(&[("DOUBLE_SEED", seed)], body).unwrap();
    }
    for dropped in ["1<4", "4<1"] {
        let run = |seed: u32, races| {
            let seed = seed.to_string();
            alone(
                &[("DOUBLE_SEED", &seed), ("DOUBLE_DROP_WAIT", dropped), ("DOUBLE_ALLOW_RACES", races)],
                body,
            )
        };
        assert!((0..3).all(|seed| run(seed, "0").is_err_and(|error| error.contains("a race"))), "{dropped}");
        assert!(
            (0..20).any(|seed| run(seed, "1").is_err_and(|error| error.contains("a wrong sum"))),
            "{dropped}"
        );
    }
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn every_wait_between_a_sidecars_kernels_and_its_slots_is_needed() {
    const WAITS: [&str; 4] = ["1<2", "1<3", "2<1", "3<1"];
    let body = || {
        let cuda = cuda();
        let on_gpu = cuda.array(Dtype::Fp32, &vec![1.0; 100_000]);
        let on_host = host_like(&cuda, &on_gpu);
        cuda.scale(&on_gpu, 2.0).unwrap();
        cuda.combine(&on_gpu, &on_host, 1.0).unwrap();
        cuda.scale(&on_gpu, 2.0).unwrap();
        assert!(cuda.values(&on_gpu).iter().all(|&value| value == 4.0));
        assert_eq!(Vec::from_iter(Counts::own().stream_waits()), WAITS);
    };
    alone(&[], body).unwrap();
    for wait in WAITS {
        assert!(alone(&[("DOUBLE_DROP_WAIT", wait)], body).unwrap_err().contains("a race"), "{wait}");
    }
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn the_driver_itself_refuses_a_write_to_a_read_only_mapping() {
    let error = alone(&[], || {
        let cuda = cuda();
        let Memory::Gpu(made) = cuda.allocate_mappable(4, Rights::Read).unwrap() else {
            panic!("on the host")
        };
        let (fd, export) = made.export().unwrap();
        let memory = Arc::new(Memory::Gpu(Importer::new(cuda.context()).open(fd, export).unwrap()));
        let array = Array { memory, dtype: Dtype::Fp32, range: 0..1 };
        // SAFETY: the address is mapped.
        unsafe { sys::cuMemsetD8Async(array.address(Rights::Read).unwrap(), 1, 4, cuda.stream().0 as _) };
        cuda.finish().unwrap();
    });
    assert!(error.unwrap_err().contains("a memset writes to read-only memory"));
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn our_calls_leave_the_capture_of_another_stream_whole_and_a_bare_query_spoils_it() {
    alone(&[], || {
        let (ours, torch) = (cuda(), cuda());
        let (context, stream) = (ours.context(), torch.stream());
        let (event, mut raw_event, mut graph) =
            (Event::new(context).unwrap(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream and the event live to the end.
        let mut capture = |body: &dyn Fn(sys::CUevent)| unsafe {
            sys::cuEventCreate(&mut raw_event, 0);
            sys::cuStreamBeginCapture_v2(
                stream.0 as _,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            );
            assert!(context.is_capturing(stream).unwrap() && !context.is_capturing(ours.stream()).unwrap());
            body(raw_event);
            sys::cuStreamEndCapture(stream.0 as _, &mut graph) == sys::CUresult::CUDA_SUCCESS
        };
        assert!(capture(&|_| assert!(event.is_done().unwrap() && ours.finish().is_ok())));
        // SAFETY: as above.
        assert!(!capture(&|raw| _ = unsafe { sys::cuEventQuery(raw) }));
        assert!(!capture(&|_| assert!(event.record(stream).is_ok() && event.is_done().is_err())));
    })
    .unwrap();
}

#[test]
#[ignore = "needs the CUDA driver of tests/cuda"]
fn gpus_are_numbered_as_listed_and_one_that_is_repeated_or_exclusive_is_refused() {
    let second = |variable, value| {
        alone(&[(variable, value)], || panic!("{}", Context::open(1).and_then(|_| cuda::uuid(1)).unwrap()))
            .unwrap_err()
    };
    for (list, says) in [
        ("5,3", "GPU-a3a3a3a3-a3a3-a3a3-a3a3-a3a3a3a3a3a3"),
        ("GPU-a2,GPU-a7a7", "GPU-a7a7a7a7"),
        ("0,-1,1", "this pod sees 1,"),
        ("0,1,0", "this pod sees 0,"),
    ] {
        assert!(second("CUDA_VISIBLE_DEVICES", list).contains(says), "{list}");
    }
    assert!(second("DOUBLE_COMPUTE_MODE", "3").contains("run nvidia-smi -i GPU-a1a1a1a1"));
    assert_eq!(cuda::find(cuda::uuid(5).unwrap()).unwrap(), 5);
}
