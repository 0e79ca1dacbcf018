//! Downloading one file, so that the cache never shows a part of it or a damaged copy.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use onnxfit_error::os::synced_if_possible;
use onnxfit_error::{Error, ErrorKind};
use reqwest::StatusCode;
use ring::digest::{Context, SHA256};

use super::client::{Client, Failure, Remote, header, retrying};
use super::is_on;
use crate::Watcher;

/// Smaller files come too fast to be worth a line or a bar.
const NOTED_BYTES: u64 = 1 << 20;
const LOCK_INTERVAL: Duration = Duration::from_millis(50);

/// Makes sure that `blob` holds the file. A download that was cut off goes on where it stopped.
pub(super) fn transfer(client: &Client, remote: &Remote, blob: &Path, watcher: Watcher) -> Result<(), Failure> {
    let failed = |cause| unwritable(blob, cause);
    let _lock = if blob.is_file() { None } else { Some(lock(blob, watcher)?) };
    if blob.is_file() {
        return Ok(());
    }
    let partial = blob.with_file_name(format!("{}.part", remote.etag));
    // Windows does not truncate through a handle that appends.
    let mut file = File::options().create(true).write(true).truncate(false).open(&partial).map_err(failed)?;
    let bar = progress_bar(remote, watcher);
    let mut furthest = 0;
    retrying(|| {
        // An attempt that gets further than any before does not count as a failed one.
        loop {
            furthest = furthest.max(file.metadata().map_err(failed)?.len());
            match client.block_on(append(client, remote, (&mut file, blob), &bar, watcher)) {
                Err(Failure::Network(_)) if file.metadata().map_err(failed)?.len() > furthest => {}
                outcome => break outcome?,
            }
        }
        if is_intact(&partial, remote).map_err(failed)? {
            return Ok(());
        }
        file.set_len(0).map_err(failed)?;
        Err(Failure::Network(format!("{} arrives damaged", remote.name)))
    })?;
    synced_if_possible(file.sync_all()).map_err(failed)?;
    drop(file);
    fs::rename(&partial, blob).map_err(failed)
}

fn unwritable(blob: &Path, cause: io::Error) -> Failure {
    let message = format!("cannot write {}: {cause}; HF_HUB_CACHE moves the cache", blob.display());
    Failure::Local(Error::new(ErrorKind::of_io(&cause), message))
}

fn check_interrupt(watcher: Watcher) -> Result<(), Failure> {
    if (watcher.is_interrupted)() {
        return Err(Failure::Local(Error::new(ErrorKind::System, "interrupted; the download goes on the next time")));
    }
    Ok(())
}

/// Waits for any other process that is fetching the same file.
fn lock(blob: &Path, watcher: Watcher) -> Result<File, Failure> {
    // Windows does not lock through a handle that only appends.
    let opened = fs::create_dir_all(blob.parent().unwrap_or(blob))
        .and_then(|()| File::options().create(true).read(true).append(true).open(blob.with_extension("lock")));
    let file = opened.map_err(|cause| unwritable(blob, cause))?;
    // Any other failure is that of a file system with no locks.
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        check_interrupt(watcher)?;
        std::thread::sleep(LOCK_INTERVAL);
    }
    Ok(file)
}

fn progress_bar(remote: &Remote, watcher: Watcher) -> ProgressBar {
    let Some(size) = remote.size.filter(|&size| size >= NOTED_BYTES) else { return ProgressBar::hidden() };
    tracing::info!("downloading {} ({})", remote.name, HumanBytes(size));
    if !watcher.shows_progress || is_on("HF_HUB_DISABLE_PROGRESS_BARS") {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  ETA {eta}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(size).with_style(style).with_finish(ProgressFinish::AndClear)
}

async fn append(
    client: &Client,
    remote: &Remote,
    (file, blob): (&mut File, &Path),
    bar: &ProgressBar,
    watcher: Watcher<'_>,
) -> Result<(), Failure> {
    let failed = |cause| unwritable(blob, cause);
    check_interrupt(watcher)?;
    let mut len = file.metadata().map_err(failed)?.len();
    let start = if remote.size.is_some_and(|size| len < size) { len } else { 0 };
    let mut answer = client.get(&remote.url, start).await?;
    let range = header(answer.headers(), "content-range").filter(|_| answer.status() == StatusCode::PARTIAL_CONTENT);
    if start == 0 || !range.is_some_and(|range| range.starts_with(&format!("bytes {start}-"))) {
        len = file.set_len(0).map(|()| 0).map_err(failed)?;
    }
    file.seek(SeekFrom::Start(len)).map_err(failed)?;
    while let Some(chunk) = answer.chunk().await? {
        check_interrupt(watcher)?;
        len += chunk.len() as u64;
        if remote.size.is_some_and(|size| len > size) {
            file.set_len(0).map_err(failed)?;
            return Err(Failure::Network(format!("{} is longer than it was said to be", remote.name)));
        }
        file.write_all(&chunk).map_err(failed)?;
        bar.set_position(len);
    }
    match remote.size {
        Some(size) if len < size => Err(Failure::Network(format!("{} stops at byte {len} of {size}", remote.name))),
        _ => Ok(()),
    }
}

/// Only the ETag of a large file is a hash of its contents alone.
fn is_intact(path: &Path, remote: &Remote) -> io::Result<bool> {
    if remote.etag.len() != 64 || !remote.etag.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(true);
    }
    let (mut file, mut hash, mut buffer) = (File::open(path)?, Context::new(&SHA256), vec![0; 1 << 20]);
    while let len @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..len]);
    }
    let digits = String::from_iter(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")));
    Ok(digits.eq_ignore_ascii_case(&remote.etag))
}
