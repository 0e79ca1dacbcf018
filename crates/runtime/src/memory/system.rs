//! What the system says of its memory.

use std::fs::read_to_string;
use std::path::Path;
use std::sync::atomic::{AtomicIsize, Ordering};

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

use super::allocator::share_one_heap;

/// This process's resident and virtual bytes.
fn own_usage() -> Option<(u64, u64)> {
    let (mut system, id) = (System::new(), sysinfo::Pid::from_u32(std::process::id()));
    let kind = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, kind);
    system.process(id).map(|process| (process.memory(), process.virtual_memory()))
}

static DEVICE_BYTES: AtomicIsize = AtomicIsize::new(0);

/// For devices: so many more bytes, or fewer, are held outside the process's own memory.
pub fn count_device_bytes(bytes: isize) {
    DEVICE_BYTES.fetch_add(bytes, Ordering::Relaxed);
}

/// The memory that this process has now, on GPUs too.
pub fn resident_bytes() -> usize {
    own_usage().map_or(0, |(resident, _)| resident as usize).saturating_add_signed(DEVICE_BYTES.load(Ordering::Relaxed))
}

/// What this process has, and what the machine and its cgroups would let it add. Other processes draw on that too.
pub fn available_bytes() -> usize {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let of_machine = Some(system.available_memory()).filter(|&bytes| bytes > 0);
    let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let free = of_machine.into_iter().chain(free_in_cgroups(&membership, Path::new("/sys/fs/cgroup"))).min();
    free.map_or(usize::MAX, |free| clamped(free).saturating_add(resident_bytes()))
}

/// What this process has, and what `ulimit -v` would let it add. Each process has that for itself.
pub fn addressable_bytes() -> usize {
    let most = number_after(&read_to_string("/proc/self/limits").unwrap_or_default(), "Max address space");
    most.map_or(usize::MAX, |most| {
        share_one_heap();
        let (resident, mapped) = own_usage().unwrap_or_default();
        clamped(most.saturating_sub(mapped).saturating_add(resident))
    })
}

fn clamped(bytes: u64) -> usize {
    bytes.try_into().unwrap_or(usize::MAX)
}

fn number_after(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}

/// The least that any cgroup above the process has free, counting cached files as free.
///
/// `sysinfo` looks only at the topmost, which misses the limits of Slurm and systemd.
fn free_in_cgroups(membership: &str, root: &Path) -> Option<u64> {
    let of_line = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, usage, prefix) = match controllers {
            "" => (root.to_owned(), "memory.max", "memory.current", ""),
            "memory" => (root.join("memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            _ => return None,
        };
        let free = |group: &Path| {
            let number = |file: &str, key: &str| number_after(&read_to_string(root.join(group).join(file)).ok()?, key);
            let (limit, usage) = (number(limit, "")?, number(usage, "")?);
            let cached = ["active_file", "inactive_file"].map(|key| number("memory.stat", &format!("{prefix}{key}")));
            Some(limit.saturating_sub(usage.saturating_sub(cached.into_iter().flatten().sum())))
        };
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(free).min()
    };
    membership.lines().filter_map(of_line).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_counts_and_cached_files_are_free() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.current", "500\n"),
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "900\n"),
            ("job/memory.stat", "anon 300\nfile 600\ninactive_file 400\nactive_file 150\n"),
            // A container sees its own group as the root, under the host's name for it.
            ("memory/memory.limit_in_bytes", "2000\n"),
            ("memory/memory.usage_in_bytes", "1500\n"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200\ntotal_active_file 100\n"),
        ] {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        assert_eq!(free_in_cgroups("0::/job/step\n", root.path()), Some(650));
        assert_eq!(free_in_cgroups("5:cpu,cpuacct:/job\n4:memory:/docker/1f\n0::/\n", root.path()), Some(800));
        assert_eq!(free_in_cgroups("0::/elsewhere\n", root.path()), None);
    }
}
