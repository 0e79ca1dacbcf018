//! Handing open files to a new process, on Windows.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::os::windows::fs::FileExt;
use std::os::windows::io::{AsRawHandle, FromRawHandle, RawHandle};
use std::os::windows::process::CommandExt;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread;

use windows_sys::Win32::Foundation::{HANDLE_FLAG_INHERIT, SetHandleInformation};
use windows_sys::Win32::Storage::FileSystem::{
    BY_HANDLE_FILE_INFORMATION, FILE_TYPE_PIPE, GetFileInformationByHandle, GetFileType,
};
use windows_sys::Win32::System::Threading::{CREATE_NO_WINDOW, GetCurrentProcess, TerminateProcess};

pub type Owned = std::os::windows::io::OwnedHandle;

/// What a process that inherits the file knows it by.
pub fn number(file: &File) -> u64 {
    file.as_raw_handle().addr() as u64
}

/// What tells the file from another that has its number by chance. Pipes have no index, and are all alike.
pub fn identity(file: &File) -> io::Result<u64> {
    let mut information = BY_HANDLE_FILE_INFORMATION::default();
    // SAFETY: the handle is open, and only `information` is written.
    unsafe {
        if GetFileType(file.as_raw_handle()) == FILE_TYPE_PIPE {
            return Ok(u64::MAX);
        }
        check(GetFileInformationByHandle(file.as_raw_handle(), &raw mut information))?;
    }
    Ok(u64::from(information.nFileIndexHigh) << 32 | u64::from(information.nFileIndexLow))
}

/// Starts a process that inherits these files.
pub fn spawn(mut command: Command, files: [&File; 2]) -> io::Result<Child> {
    // With a hidden console of its own, a worker leaves Ctrl-C and a closed window to the main one, which stops them all
    // between two steps. It cannot write to this console, so its warnings are relayed.
    command.creation_flags(CREATE_NO_WINDOW);
    if io::stderr().is_terminal() {
        command.stderr(Stdio::piped());
    }
    let inherit = |flags| files.iter().try_for_each(|file| set_flags(file.as_raw_handle(), flags));
    let spawned = inherit(HANDLE_FLAG_INHERIT).and_then(|()| command.spawn());
    let _ = inherit(0);
    let mut child = spawned?;
    if let Some(errors) = child.stderr.take() {
        // Without the thread, the pipe closes and only the warnings are lost.
        let _ = thread::Builder::new().name("onnxfit-relay".into()).spawn(|| relay(errors));
    }
    Ok(child)
}

fn relay(errors: ChildStderr) {
    for line in BufReader::new(errors).split(b'\n').map_while(Result::ok) {
        // A console takes only valid text.
        let _ = writeln!(io::stderr(), "{}", String::from_utf8_lossy(&line));
    }
}

/// The open file with this number, which the processes that this one starts then do not inherit.
///
/// # Safety
/// The file must not be dropped if anything else owns it.
pub unsafe fn adopt(number: u64) -> io::Result<File> {
    let handle = std::ptr::without_provenance_mut(usize::try_from(number).map_err(io::Error::other)?);
    set_flags(handle, 0)?;
    // SAFETY: the handle is open, and the caller answers for its ownership.
    Ok(unsafe { File::from_raw_handle(handle) })
}

fn set_flags(handle: RawHandle, flags: u32) -> io::Result<()> {
    // SAFETY: the call touches no memory, and fails for a handle that is not open.
    check(unsafe { SetHandleInformation(handle, HANDLE_FLAG_INHERIT, flags) })
}

fn check(succeeded: i32) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub fn write_zero_at(file: &File, offset: u64) -> io::Result<()> {
    file.seek_write(&[0], offset).map(drop)
}

pub fn exit_at_once() {
    // SAFETY: unlike `ExitProcess`, this runs no library's code, so it does not matter what the other threads do.
    unsafe { TerminateProcess(GetCurrentProcess(), 1) };
}
