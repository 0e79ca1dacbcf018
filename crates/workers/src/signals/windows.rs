//! The console's events, as the signals that mean the same on Unix.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{io, thread};

use windows_sys::Win32::System::Console::{CTRL_BREAK_EVENT, CTRL_C_EVENT, SetConsoleCtrlHandler};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, TerminateProcess};

const SIGHUP: i32 = 1;
const SIGINT: i32 = 2;
const SIGTERM: i32 = 15;

type Listener = Box<dyn Fn(i32) + Send>;

static LISTENERS: Mutex<Vec<Listener>> = Mutex::new(Vec::new());

/// Tells `listener` of Ctrl-C as SIGINT, of Ctrl-Break as SIGTERM, and of a closed window or a shutdown as SIGHUP.
///
/// A second of the first two ends the process at once, with 128 plus its number. After the last, the process lives until
/// it exits or the system loses patience, which by default takes 5 seconds.
pub fn on_console_events(listener: impl Fn(i32) + Send + 'static) -> io::Result<()> {
    let mut listeners = LISTENERS.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the handler has the signature that the system expects, and may run on any thread.
    if listeners.is_empty() && unsafe { SetConsoleCtrlHandler(Some(handle), 1) } == 0 {
        return Err(io::Error::last_os_error());
    }
    listeners.push(Box::new(listener));
    Ok(())
}

/// The system calls this on a new thread for each event.
extern "system" fn handle(event: u32) -> i32 {
    static HAS_COME: AtomicBool = AtomicBool::new(false);
    let signal = match event {
        CTRL_C_EVENT => SIGINT,
        CTRL_BREAK_EVENT => SIGTERM,
        _ => SIGHUP,
    };
    if signal != SIGHUP && HAS_COME.swap(true, Ordering::Relaxed) {
        // SAFETY: this runs no code of the process, so it does not matter what the other threads do.
        unsafe { TerminateProcess(GetCurrentProcess(), 128 + signal as u32) };
    }
    LISTENERS.lock().unwrap_or_else(PoisonError::into_inner).iter().for_each(|listener| listener(signal));
    if signal == SIGHUP {
        // The system ends the process as soon as this returns.
        loop {
            thread::park();
        }
    }
    1
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use windows_sys::Win32::System::Console::CTRL_CLOSE_EVENT;

    use super::*;

    #[test]
    fn a_closed_window_is_held_open_and_ctrl_c_is_not() {
        let (sender, signals) = mpsc::channel();
        on_console_events(move |signal| sender.send(signal).unwrap()).unwrap();
        let closing = thread::spawn(|| handle(CTRL_CLOSE_EVENT));
        assert_eq!(signals.recv(), Ok(SIGHUP));
        assert_eq!((handle(CTRL_C_EVENT), signals.recv()), (1, Ok(SIGINT)));
        thread::sleep(Duration::from_millis(50));
        assert!(!closing.is_finished());
    }
}
