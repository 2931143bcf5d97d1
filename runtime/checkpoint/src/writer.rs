//! Writes one file, several parts at a time.
//!
//! A bucket keeps, and charges for, the parts of an upload that is never finished, and no listing shows them. So
//! while an upload lasts, a small file in `.unfinished/` has its id, with which someone else can abort it.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use object_store::multipart::PartId;
use object_store::path::Path;
use object_store::{MultipartUpload, ObjectStoreExt, PutPayloadMut};

use crate::Result;
use crate::objects::{Objects, Place, Tasks, if_found};

/// S3 takes parts of at least 5 MiB, and at most 10,000 of them.
const MIN_PART_BYTES: usize = 8 << 20;
const MAX_PARTS: usize = 9000;

const MARKERS: &str = ".unfinished";

/// No upload takes this long, so its writer is dead, whichever job it was of.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

/// The size of the parts of a file of so many bytes.
pub(crate) fn part_bytes(bytes: usize) -> usize {
    MIN_PART_BYTES.max(bytes / MAX_PARTS)
}

/// Nothing shows until it is finished. Dropping it before that aborts the upload.
pub(crate) struct Writer<'a> {
    objects: &'a Objects,
    file: String,
    path: Path,
    part_bytes: usize,
    parts_at_once: usize,
    buffer: PutPayloadMut,
    /// Only a file of more than one part has one: a volume's upload, or the id of a bucket's.
    staged: Option<Box<dyn MultipartUpload>>,
    id: Option<String>,
    sending: Tasks<'a, Option<PartId>>,
    sent: Vec<PartId>,
}

impl<'a> Writer<'a> {
    pub fn new(objects: &'a Objects, file: &str, bytes: usize, parts_at_once: usize) -> Result<Self> {
        let mut writer = Self {
            objects,
            file: file.to_owned(),
            path: objects.path(file)?,
            part_bytes: part_bytes(bytes),
            parts_at_once,
            buffer: PutPayloadMut::new(),
            staged: None,
            id: None,
            sending: Tasks::new(objects, "write to"),
            sent: Vec::new(),
        };
        match &objects.place {
            _ if bytes <= writer.part_bytes => {}
            Place::Volume(_) => {
                writer.staged = Some(objects.run("write to", objects.client.put_multipart(&writer.path))?);
            }
            Place::Bucket(uploads) => {
                let id = writer.id.insert(objects.run("write to", uploads.create_multipart(&writer.path))?);
                objects.put(&marker(file), format!("{id}\n{file}"))?;
            }
        }
        Ok(writer)
    }

    pub fn write(&mut self, mut bytes: Bytes) -> Result<()> {
        while !bytes.is_empty() {
            if self.buffer.content_length() == self.part_bytes {
                self.send()?;
            }
            self.buffer.push(bytes.split_to(bytes.len().min(self.part_bytes - self.buffer.content_length())));
        }
        Ok(())
    }

    /// Does all that takes long, once every byte has been written.
    pub fn flush(&mut self) -> Result<()> {
        if !self.buffer.is_empty() && (self.staged.is_some() || self.id.is_some()) {
            self.send()?;
        }
        self.wait_for_parts(0)
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush()?;
        let objects = self.objects;
        match (&mut self.staged, &self.id, &objects.place) {
            (Some(staged), ..) => objects.run("write to", staged.complete()).map(drop),
            (_, Some(id), Place::Bucket(uploads)) => {
                objects.run(
                    "write to",
                    uploads.complete_multipart(&self.path, id, std::mem::take(&mut self.sent)),
                )?;
                self.id = None;
                // A store that allows no deleting can still be written to.
                _ = objects.delete([marker(&self.file)]);
                Ok(())
            }
            _ => objects.put(&self.file, std::mem::take(&mut self.buffer)),
        }
    }

    fn send(&mut self) -> Result<()> {
        self.wait_for_parts(self.parts_at_once - 1)?;
        let part = std::mem::take(&mut self.buffer).freeze();
        if let Some(staged) = &mut self.staged {
            let put = staged.put_part(part);
            self.sending.push(async { put.await.map(|()| None) });
        } else if let (Some(id), Place::Bucket(uploads)) = (self.id.clone(), self.objects.place.clone()) {
            let (path, index) = (self.path.clone(), self.sent.len() + self.sending.len());
            self.sending.push(async move { uploads.put_part(&path, &id, index, part).await.map(Some) });
        } else {
            return Err(crate::Error::Failed(format!("{} has grown while it was being written", self.file)));
        }
        Ok(())
    }

    fn wait_for_parts(&mut self, most: usize) -> Result<()> {
        while self.sending.len() > most {
            self.sent.extend(self.sending.pop().transpose()?.flatten());
        }
        Ok(())
    }
}

impl Drop for Writer<'_> {
    /// A volume's upload removes its own file. If the store is down, the marker stays for later.
    fn drop(&mut self) {
        self.sending = Tasks::new(self.objects, "write to");
        if let Some(id) = self.id.take().filter(|_| self.objects.health.outage().is_none()) {
            _ = abort(self.objects, &self.file, &id);
        }
    }
}

/// Aborts the uploads of the files whose names begin with `start`, and all that are abandoned.
pub(crate) fn abort_uploads(objects: &Objects, start: &str) -> Result<()> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    for found in objects.list(MARKERS)?.objects {
        let is_abandoned = now.saturating_add_signed(-found.last_modified.timestamp()) > ABANDONED.as_secs();
        let name = format!("{MARKERS}/{}", found.location.filename().unwrap_or_default());
        if is_abandoned || name.starts_with(&marker(start)) {
            let read = async { objects.client.get(&found.location).await?.bytes().await };
            let text = objects.run("read from", async { if_found(read.await) })?.unwrap_or_default();
            if let Some((id, file)) = String::from_utf8_lossy(&text).split_once('\n') {
                abort(objects, file, id)?;
            }
        }
    }
    Ok(())
}

fn abort(objects: &Objects, file: &str, id: &str) -> Result<()> {
    let (Place::Bucket(uploads), path, id) = (&objects.place, objects.path(file)?, id.to_owned()) else {
        return Ok(());
    };
    objects.run("abort an upload to", async { if_found(uploads.abort_multipart(&path, &id).await) })?;
    objects.delete([marker(file)])
}

fn marker(file: &str) -> String {
    format!("{MARKERS}/{}", file.replace('/', "--"))
}
