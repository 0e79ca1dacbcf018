//! Counting the cores that the process may use.

/// The physical cores among the CPUs that the process may use, and no more than its quota allows. A second thread on a
/// core finds the multipliers busy and halves the first one's caches.
pub fn physical_cores() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    reported().map_or(allowed, |cores| cores.clamp(1, allowed))
}

#[cfg(target_os = "linux")]
fn reported() -> Option<usize> {
    use std::fs::read_to_string;
    let siblings = |cpu| read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    count_cores(&read_to_string("/proc/thread-self/status").ok()?, siblings)
}

#[cfg(not(target_os = "linux"))]
fn reported() -> Option<usize> {
    Some(num_cpus::get_physical())
}

/// `siblings` names the CPUs that share a core with the one that it is given.
#[cfg(any(target_os = "linux", test))]
fn count_cores(status: &str, siblings: impl Fn(usize) -> Option<String>) -> Option<usize> {
    let mut cores = std::collections::HashSet::new();
    for range in status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        // The list may have CPUs that are not there.
        cores.extend((first.parse().ok()?..=last.parse().ok()?).filter_map(&siblings));
    }
    Some(cores.len()).filter(|&count| count > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_that_share_a_core_count_once() {
        let siblings = |cpu: usize| (cpu < 16).then(|| format!("{},{}\n", cpu % 8, cpu % 8 + 8));
        let count = |list: &str| count_cores(&format!("Name:\tx\nCpus_allowed_list:\t{list}\n"), siblings);
        assert_eq!(
            ["0-15", "0-255", "0-3,8,13", "2", "20-21", "?"].map(count),
            [Some(8), Some(8), Some(5), Some(1), None, None]
        );
    }
}
