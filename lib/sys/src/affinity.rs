//! CPU affinity with masks that grow: `cpu_set_t` ends at 1,024 CPUs.

use std::io;

use crate::{check, mask_of};

/// The CPUs that this process's main thread may run on.
pub fn allowed() -> io::Result<Vec<u32>> {
    let mut mask = vec![0u64; 1];
    loop {
        let (pid, bytes) = (std::process::id(), size_of_val(&mask[..]));
        // SAFETY: the kernel writes at most `bytes` into `mask`.
        match check(unsafe { libc::syscall(libc::SYS_sched_getaffinity, pid, bytes, mask.as_mut_ptr()) }) {
            Ok(()) => return Ok(members(&mask)),
            // The kernel has more possible CPUs than the mask has bits.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) && mask.len() < 1024 => {
                mask.resize(mask.len() * 2, 0)
            }
            Err(error) => return Err(error),
        }
    }
}

fn members(mask: &[u64]) -> Vec<u32> {
    (0..mask.len() as u32 * 64).filter(|&cpu| mask[cpu as usize / 64] >> (cpu % 64) & 1 == 1).collect()
}

/// Keeps the calling thread on one CPU.
pub fn pin(cpu: u32) -> io::Result<()> {
    confine(&[cpu])
}

/// Keeps the calling thread, and what it starts later, on these CPUs.
pub fn confine(cpus: &[u32]) -> io::Result<()> {
    let mask = mask_of(cpus);
    // SAFETY: the kernel reads only the given length of `mask`.
    check(unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&mask[..]), mask.as_ptr()) })
}

/// The CPU that the calling thread is on now.
pub fn current() -> u32 {
    rustix::thread::sched_getcpu() as u32
}

/// The NUMA node of the CPU that the calling thread is on.
pub fn own_node() -> io::Result<u32> {
    let (mut node, none) = (0u32, std::ptr::null_mut::<u32>());
    // SAFETY: the kernel writes one number through the one pointer that is not null.
    check(unsafe { libc::syscall(libc::SYS_getcpu, none, &raw mut node, none) })?;
    Ok(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_past_1024_fit_the_mask() {
        assert_eq!(members(&mask_of(&[3, 5000])), [3, 5000]);
        assert_eq!(pin(50_000).unwrap_err().raw_os_error(), Some(libc::EINVAL));
    }

    #[test]
    fn a_pinned_thread_runs_where_it_was_put() {
        for cpu in allowed().unwrap() {
            let ran_on = std::thread::spawn(move || pin(cpu).map(|()| current())).join().unwrap();
            assert_eq!(ran_on.unwrap(), cpu);
        }
    }
}
