//! Copies between files and the device.
//!
//! Mapping a file costs a page fault for every few pages, and a file that shrinks then kills the
//! process. So the workers of a large copy read straight into their staging buffers instead, or
//! write from them. They share all the parts of a call, so that small tensors keep them busy too.
//!
//! Limits: the bytes pass through the page cache. A buffer in host memory, and every buffer when no
//! staging memory can be had, is served by one thread through ordinary memory.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;

use super::chunks::{Chunk, fetch_chunks, send_chunks};
use super::download::download_elements;
use super::staging::{MOST_BYTES, StagingBuffer};
use super::upload::upload;
use super::workers::Plan;
use super::{DataFile, wait_for_turn};
use crate::base::error::{Error, Result};
use crate::base::source_line::SourceLine;
use crate::device::Waited;
use crate::memory::{Region, View, ViewMut};
use crate::stream::{Operation, Stream, capture, overlap, submit_unlocked, taints};

impl Stream {
    /// Fills buffers or views from files, after the stream's earlier work.
    ///
    /// Each part is a destination, a file, and an offset in bytes, which need not be aligned. The
    /// destination gives the length. Pass all of a model's tensors in one call: [several
    /// threads](crate::Staging) share them. For tensors of different types, [cast](ViewMut::cast) each to bytes.
    ///
    /// The call waits for the stream, and the files have been read when it returns.
    ///
    /// ```no_run
    /// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
    /// # let weights = [vec![0.5f32; 1024], vec![2.0; 1024 * 1024]].concat();
    /// # std::fs::write("weights.bin", cuda_rt::bytemuck::cast_slice(&weights)).unwrap();
    /// let file = cuda_rt::DataFile::open("weights.bin")?;
    /// let mut bias = stream.alloc::<f32>(1024)?;
    /// let mut matrix = stream.alloc::<f32>(1024 * 1024)?;
    /// stream.upload_from_files([(&mut bias, &file, 0), (&mut matrix, &file, 4096)])?;
    /// # assert!([stream.download(&bias)?, stream.download(&matrix)?].concat() == weights);
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Io`](crate::ErrorKind::Io), with the file's name, if a file is too short or cannot be read. A
    /// file that is too short from the start leaves every destination as it was. After a later
    /// failure, their contents are unspecified.
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if destinations overlap, or a part ends beyond
    /// the largest offset. [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock) behind a gate of this
    /// thread. [`Capture`](crate::ErrorKind::Capture) in a capture, outside [`Stream::eagerly`]. Also
    /// those of [queued work](crate::Error#errors-of-queued-work).
    #[track_caller]
    pub fn upload_from_files<'a, 'f, T: Pod>(
        &self,
        parts: impl IntoIterator<Item = (impl Into<ViewMut<'a, T>>, &'f DataFile, u64)>,
    ) -> Result<()> {
        const CALL: &str = "Stream::upload_from_files";
        let _line = SourceLine::enter();
        let mut runs = Runs::default();
        for (to, file, offset) in parts {
            runs.add(CALL, to.into().region(), file, offset)?;
        }
        runs.upload(self, CALL)
    }

    /// Writes buffers or views to files, after the stream's earlier work, and waits for that.
    ///
    /// Each part is a file, an offset in bytes, and a source. A file grows as needed, and its other
    /// bytes stay. To have the data on the disk, call `sync_all` on [the file](DataFile::as_file).
    ///
    /// ```no_run
    /// # let stream = cuda_rt::Stream::new(&cuda_rt::Device::new(0)?)?;
    /// let bias = stream.zeros::<f32>(1024)?;
    /// let file = cuda_rt::DataFile::create("weights.bin")?;
    /// stream.download_to_files([(&file, 0, &bias)])?;
    /// assert_eq!(std::fs::read("weights.bin").unwrap(), [0; 4096]);
    /// # Ok::<(), cuda_rt::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Io`](crate::ErrorKind::Io), with the file's name, if a file cannot be written. After any
    /// failure, some of the parts may have been written.
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if parts overlap in one [`DataFile`], a part
    /// ends beyond the largest offset, or on Unix a file is open for appending. Also those of
    /// [`Stream::download_into`].
    #[track_caller]
    pub fn download_to_files<'a, 'f, T: Pod>(
        &self,
        parts: impl IntoIterator<Item = (&'f DataFile, u64, impl Into<View<'a, T>>)>,
    ) -> Result<()> {
        const CALL: &str = "Stream::download_to_files";
        let _line = SourceLine::enter();
        let mut runs = Runs::default();
        for (file, offset, from) in parts {
            runs.add(CALL, from.into().region(), file, offset)?;
        }
        runs.download(self, CALL)
    }
}

/// The file's side of one part.
#[derive(Clone, Copy)]
struct Extent<'a> {
    file: &'a DataFile,
    file_offset: u64,
    /// Where the part starts in its [`Run`].
    run_offset: usize,
    bytes: usize,
}

impl Extent<'_> {
    fn file_end(&self) -> u64 {
        self.file_offset + self.bytes as u64
    }

    fn is_in_file_of(&self, other: &Self) -> bool {
        ptr::eq(self.file, other.file)
    }
}

/// Parts that lie side by side on the device, such as the rows of a block of a matrix's columns.
/// They cross the bus together.
struct Run<'a> {
    on_device: Region<'a>,
    extents: Vec<Extent<'a>>,
}

impl Run<'_> {
    fn is_continued_by(&self, next: Region<'_>) -> bool {
        let end = self.on_device.address + self.on_device.bytes as u64;
        Arc::ptr_eq(self.on_device.resource, next.resource) && end == next.address
    }

    fn chunks(&self, most_bytes: usize) -> impl Iterator<Item = FileChunk<'_>> {
        let whole = self.on_device;
        (0..whole.bytes).step_by(most_bytes).map(move |offset| Chunk {
            whole,
            offset,
            bytes: most_bytes.min(whole.bytes - offset),
            on_host: &self.extents[..],
        })
    }
}

/// A chunk of a [`Run`], with all the extents of that run.
type FileChunk<'a> = Chunk<'a, &'a [Extent<'a>]>;

impl FileChunk<'_> {
    /// Calls `visit` with a file and an offset in it, for each range of the chunk's bytes.
    fn visit_files(
        &self,
        mut visit: impl FnMut(&DataFile, u64, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let chunk_end = self.offset + self.bytes;
        let first = self.on_host.partition_point(|extent| extent.run_offset <= self.offset) - 1;
        for extent in self.on_host[first..].iter().take_while(|next| next.run_offset < chunk_end) {
            let start = extent.run_offset.max(self.offset);
            let end = (extent.run_offset + extent.bytes).min(chunk_end);
            let file_offset = extent.file_offset + (start - extent.run_offset) as u64;
            visit(extent.file, file_offset, start - self.offset..end - self.offset)?;
        }
        Ok(())
    }

    fn read(&self, call: &'static str, to: &mut [u8]) -> Result<()> {
        self.visit_files(|file, offset, range| file.read(call, &mut to[range], offset))
    }

    fn write(&self, call: &'static str, from: &[u8]) -> Result<()> {
        self.visit_files(|file, offset, range| file.write(call, offset, &from[range]))
    }
}

/// The parts of one call that are not empty.
#[derive(Default)]
struct Runs<'a>(Vec<Run<'a>>);

impl<'a> Runs<'a> {
    fn add(
        &mut self,
        call: &'static str,
        on_device: Region<'a>,
        file: &'a DataFile,
        file_offset: u64,
    ) -> Result<()> {
        let bytes = on_device.bytes;
        if bytes == 0 {
            return Ok(());
        }
        // The systems take offsets as signed numbers.
        if file_offset.saturating_add(bytes as u64) > i64::MAX as u64 {
            let name = file.name();
            let why = format!("{bytes} bytes at offset {file_offset} of {name} fit in no file");
            return Err(Error::invalid(call, why));
        }
        let extent = Extent { file, file_offset, run_offset: 0, bytes };
        match self.0.last_mut() {
            Some(run) if run.is_continued_by(on_device) => {
                run.extents.push(Extent { run_offset: run.on_device.bytes, ..extent });
                run.on_device.bytes += bytes;
            }
            _ => self.0.push(Run { on_device, extents: vec![extent] }),
        }
        Ok(())
    }

    /// All extents, sorted by file and then by offset.
    fn extents_by_file(&self) -> Vec<&Extent<'a>> {
        let mut extents = Vec::from_iter(self.0.iter().flat_map(|run| &run.extents));
        extents.sort_unstable_by_key(|extent| (ptr::from_ref(extent.file), extent.file_offset));
        extents
    }

    fn check_readable(&self, call: &'static str) -> Result<()> {
        for of_one_file in self.extents_by_file().chunk_by(|a, b| a.is_in_file_of(b)) {
            let end = of_one_file.iter().map(|extent| extent.file_end()).max().unwrap_or(0);
            of_one_file[0].file.check_length(call, end)?;
        }
        Ok(())
    }

    fn check_writable(&self, call: &'static str) -> Result<()> {
        for of_one_file in self.extents_by_file().chunk_by(|a, b| a.is_in_file_of(b)) {
            let file = of_one_file[0].file;
            file.check_not_appending(call)?;
            for pair in of_one_file.windows(2) {
                let offset = pair[1].file_offset;
                if offset < pair[0].file_end() {
                    let why = format!("two parts would write byte {offset} of {}", file.name());
                    return Err(Error::invalid(call, why));
                }
            }
        }
        Ok(())
    }

    /// Decides which runs go through staging memory.
    fn route(&self, stream: &Stream) -> Route<'_> {
        // A copy between two places on the host would block: see `via_device`.
        let (mut unstaged, mut staged): (Vec<_>, Vec<_>) =
            self.0.iter().partition(|run| run.on_device.resource.is_on_host());
        let mut buffer = None;
        if !staged.is_empty() {
            buffer = StagingBuffer::take(stream.device(), MOST_BYTES);
        }
        if buffer.is_none() {
            unstaged.append(&mut staged);
        }
        let plan = Plan::new(stream, staged.iter().map(|run| run.on_device.bytes).sum());
        Route { staged, unstaged, buffer, plan }
    }

    fn upload(&self, stream: &Stream, call: &'static str) -> Result<()> {
        capture::refuse(call, "load the files before the capture, or in `Stream::eagerly`")?;
        if self.0.is_empty() {
            return Ok(());
        }
        let _current = stream.device().context().enter(call)?;
        let writes = Vec::from_iter(self.0.iter().map(|run| run.on_device.write()));
        overlap::check_uses(call, &writes)?;
        self.check_readable(call)?;
        // The copy's workers cannot see this thread's gates.
        wait_for_turn(stream, call, &writes)?;
        stream.device().after_wait(Waited::InDriver);

        let _no_capture_halfway = submit_unlocked(stream, Operation::marker(call), [])?;
        let Route { staged, unstaged, buffer, plan } = self.route(stream);
        if let Some(buffer) = buffer {
            let chunks = staged.iter().flat_map(|run| run.chunks(plan.chunk));
            let stage = |chunk: &FileChunk<'_>, to: &mut [u8]| chunk.read(call, to);
            // SAFETY: the buffer has `MOST_BYTES`.
            unsafe { send_chunks(stream, call, plan, buffer, chunks, stage) }?;
        }
        let mut memory = Vec::new();
        for chunk in unstaged.iter().flat_map(|run| run.chunks(MOST_BYTES)) {
            memory.resize(chunk.bytes, 0);
            chunk.read(call, &mut memory)?;
            upload(stream, call, chunk.on_device(), &memory)?;
        }
        Ok(())
    }

    fn download(&self, stream: &Stream, call: &'static str) -> Result<()> {
        capture::refuse(call, "return the buffers from the closure, and save them after a replay")?;
        if self.0.is_empty() {
            return Ok(());
        }
        let _current = stream.device().context().enter(call)?;
        self.check_writable(call)?;
        let reads = Vec::from_iter(self.0.iter().map(|run| run.on_device.read()));
        // Another thread may replace a shared buffer's bytes, and so their taints, right after the copy.
        let taints_before = Vec::from_iter(reads.iter().copied().map(taints::of));
        // The copy's workers cannot see this thread's gates.
        wait_for_turn(stream, call, &reads)?;
        // What failed work wrote must not reach a file.
        for taints in taints_before {
            taints.check_data()?;
        }

        let _no_capture_halfway = submit_unlocked(stream, Operation::marker(call), [])?;
        let Route { staged, unstaged, buffer, plan } = self.route(stream);
        if let Some(buffer) = buffer {
            let portions = staged.iter().flat_map(|run| run.chunks(plan.chunk)).map(Some);
            let deliver = |chunk: FileChunk<'_>, from: &[u8]| chunk.write(call, from);
            // SAFETY: the buffer has `MOST_BYTES`, and so holds two of the largest chunks.
            unsafe { fetch_chunks(stream, call, plan, buffer, portions, deliver) }?;
        }
        let mut memory = Vec::new();
        for chunk in unstaged.iter().flat_map(|run| run.chunks(MOST_BYTES)) {
            memory.resize(chunk.bytes, 0);
            download_elements(stream, call, &mut memory, chunk.on_device())?;
            chunk.write(call, &memory)?;
        }
        stream.device().after_wait(Waited::ByPolling);
        reads.into_iter().try_for_each(|read| taints::of(read).check_data())
    }
}

/// The way that each run of a call takes.
struct Route<'a> {
    staged: Vec<&'a Run<'a>>,
    /// These pass through ordinary memory.
    unstaged: Vec<&'a Run<'a>>,
    /// The calling thread's staging buffer, of [`MOST_BYTES`]. `None` if no run is staged.
    buffer: Option<StagingBuffer>,
    plan: Plan,
}
