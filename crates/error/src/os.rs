//! The error codes of Windows and macOS that the standard library gives no kind.

use std::io::{self, ErrorKind};

/// Whether Windows may have refused to rename or remove a file only because something has it open or mapped.
pub fn is_in_use(error: &io::Error) -> bool {
    const ACCESS_DENIED: i32 = 5;
    const SHARING_VIOLATION: i32 = 32;
    const LOCK_VIOLATION: i32 = 33;
    const DIR_NOT_EMPTY: i32 = 145;
    const USER_MAPPED_FILE: i32 = 1224;
    let codes = [ACCESS_DENIED, SHARING_VIOLATION, LOCK_VIOLATION, DIR_NOT_EMPTY, USER_MAPPED_FILE];
    cfg!(windows) && error.raw_os_error().is_some_and(|code| codes.contains(&code))
}

/// The outcome of forcing a file onto the disk, which is no failure where the file system cannot do it.
///
/// Some network file systems cannot, above all for folders, and most refuse macOS's `F_FULLFSYNC`.
pub fn synced_if_possible(outcome: io::Result<()>) -> io::Result<()> {
    const ENOTTY: i32 = 25;
    const ENOTSUP: i32 = 45;
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        Err(error) if cfg!(target_os = "macos") && matches!(error.raw_os_error(), Some(ENOTTY | ENOTSUP)) => Ok(()),
        outcome => outcome,
    }
}
