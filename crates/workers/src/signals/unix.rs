//! What a process has inherited of its parent's handling of signals.

/// Whether the process ignores this signal, as it does SIGHUP under `nohup`.
pub fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros are a valid `sigaction`, and with no new action the call only reads the current one into it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
