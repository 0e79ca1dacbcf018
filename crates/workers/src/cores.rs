//! Dividing a machine among the ranks that run on it.

use crate::Result;

/// Room for the longest host name that POSIX allows.
const HOST_BYTES: usize = 256;

/// Where a rank runs.
struct Placement {
    host: Vec<u8>,
    /// The CPUs that it may use.
    cpus: Vec<u32>,
}

/// The number of ranks on this rank's machine, its place among those, and its share of the `allowed` cores. `index` and
/// `exchange` are the group's.
pub(crate) fn share(
    index: usize,
    allowed: usize,
    exchange: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>>,
) -> Result<(usize, usize, usize)> {
    let own = Placement { host: host_name().into(), cpus: own_cpus(allowed) };
    let all = exchange(&[&own.host[..], bytemuck::cast_slice(&own.cpus)].concat())?;
    let decode = |message: &Vec<u8>| {
        let (host, cpus) = message.split_at_checked(HOST_BYTES)?;
        Some(Placement { host: host.into(), cpus: bytemuck::pod_collect_to_vec(cpus) })
    };
    let all = Vec::from_iter(all.iter().filter_map(decode));
    let (neighbours, cores) = divide(&own, &all, allowed);
    Ok((neighbours, all.iter().take(index).filter(|rank| rank.host == own.host).count(), cores))
}

fn divide(own: &Placement, all: &[Placement], allowed: usize) -> (usize, usize) {
    let here = Vec::from_iter(all.iter().filter(|rank| rank.host == own.host));
    // A launcher may have bound each rank to CPUs of its own, which are then not to be divided again.
    let rivals = here.iter().filter(|rank| rank.cpus.iter().any(|cpu| own.cpus.contains(cpu))).count();
    // Fewer cores than CPUs means a container's quota, which all the ranks in it draw on.
    let sharers = if allowed < own.cpus.len() { here.len() } else { rivals };
    (here.len().max(1), (allowed / sharers.max(1)).max(1))
}

fn host_name() -> [u8; HOST_BYTES] {
    #[cfg_attr(windows, expect(unused_mut, reason = "there are no ranks there"))]
    let mut name = [0; HOST_BYTES];
    #[cfg(unix)]
    // SAFETY: the call writes at most as many bytes as it is told of.
    unsafe {
        libc::gethostname(name.as_mut_ptr().cast(), name.len());
    }
    name
}

/// Where the system does not say, all ranks are taken to have the same ones.
fn own_cpus(allowed: usize) -> Vec<u32> {
    #[cfg(target_os = "linux")]
    // SAFETY: a set of zeros is valid, the call is given its size, and each CPU asked about is within it.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        if libc::sched_getaffinity(0, size_of_val(&set), &mut set) == 0 {
            return (0..8 * size_of_val(&set) as u32).filter(|&cpu| libc::CPU_ISSET(cpu as usize, &set)).collect();
        }
    }
    (0..allowed as u32).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_divide_only_what_they_share() {
        let rank = |host: &str, cpus: std::ops::Range<u32>| Placement { host: host.into(), cpus: cpus.collect() };
        let of_first = |ranks: &[Placement], allowed| divide(&ranks[0], ranks, allowed);
        assert_eq!(of_first(&[rank("a", 4..6), rank("a", 4..6)], 2), (2, 1), "a container's set of CPUs");
        assert_eq!(of_first(&[rank("a", 0..64), rank("a", 0..64)], 4), (2, 2), "a container's quota");
        assert_eq!(of_first(&[rank("a", 0..32), rank("a", 32..64)], 4), (2, 2), "bound ranks under a quota");
        assert_eq!(of_first(&[rank("a", 0..8), rank("a", 8..16)], 8), (2, 8), "bound ranks");
        assert_eq!(of_first(&[rank("a", 0..8), rank("a", 8..16), rank("a", 0..8)], 8), (3, 4), "bound to sockets");
        assert_eq!(of_first(&[rank("a", 0..8), rank("b", 0..8)], 8), (1, 8), "two machines");
    }
}
