//! A trainer's GPU, and the thread that launches its sidecar's kernels there.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use shardkeep_collective::nccl::{self, Streams};
use shardkeep_core::{ChunkId, Extent, IoPool};
use shardkeep_device::cuda::{self, Context, Cuda, StreamHandle, Uuid};
use shardkeep_protocol::Connection;

use crate::error::{Error, Result};

/// As long as PyTorch gives its own NCCL calls. A peer that has died is noticed sooner, by the sidecars.
const NCCL_DEADLINE: Duration = Duration::from_secs(600);

pub(crate) struct Gpu {
    pub context: Context,
    pub streams: Arc<Streams>,
    /// The least memory that was free during backward, until the first step of a new model.
    pub room_bytes: Option<usize>,
    /// Where each chunk was when it was last pinned.
    blocks: BTreeMap<ChunkId, Extent>,
}

impl Gpu {
    pub fn open(gpu: Uuid, connection: Connection) -> Result<Self> {
        // It launches nothing on host memory, and so needs no slots.
        let cuda = Cuda::open(cuda::find(gpu)?, IoPool { size: 0, wanted_buffer_bytes: 0 })?;
        let (context, streams) = (cuda.context(), Arc::new(Streams::new(cuda.context())));
        let shared = streams.clone();
        let serve = move || nccl::serve(&connection, &cuda, &shared, NCCL_DEADLINE);
        thread::Builder::new().name("shardkeep-nccl".into()).spawn(serve)?;
        Ok(Self { context, streams, room_bytes: None, blocks: BTreeMap::new() })
    }

    pub fn refuse_capture(&self, stream: StreamHandle) -> Result<()> {
        if self.context.is_capturing(stream)? {
            return Err(Error::Failed(
                "a CUDA graph cannot capture sharded weights, whose addresses change from step to step; run the \
                 model outside torch.cuda.graph(), and compile it without mode=\"reduce-overhead\""
                    .into(),
            ));
        }
        Ok(())
    }

    pub fn before_reading(
        &mut self,
        chunks: &[ChunkId],
        blocks: &[Extent],
        stream: StreamHandle,
    ) -> Result<()> {
        self.blocks.extend(chunks.iter().copied().zip(blocks.iter().copied()));
        Ok(self.streams.before_operator(stream, blocks)?)
    }

    pub fn after_reading(&self, chunks: &[ChunkId], stream: StreamHandle) -> Result<()> {
        let blocks = Vec::from_iter(chunks.iter().filter_map(|chunk| self.blocks.get(chunk)).copied());
        Ok(self.streams.after_operator(stream, &blocks)?)
    }

    pub fn measure_room(&mut self) -> Result<()> {
        if let Some(least) = &mut self.room_bytes {
            *least = self.context.free_bytes()?.min(*least);
        }
        Ok(())
    }
}
