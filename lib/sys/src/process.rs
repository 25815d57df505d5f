//! Priority, lifetime and accounting of this process and its children.

use std::{io, num::NonZeroU64, time::Duration};

use rustix::process::{Resource, Signal};

use crate::check;

/// Makes this process, and the threads it starts later, the least important on the host.
pub fn step_back() -> io::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::process::setpriority_process(None, 19)?;
    // A batch task never preempts another when it wakes, whichever cgroup that one is in.
    let no_priority: libc::c_int = 0;
    // SAFETY: the kernel's `sched_param` is this one integer.
    check(unsafe {
        libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_BATCH, &raw const no_priority)
    })?;
    // The default slack of 50 µs would triple each nap between slices.
    rustix::thread::set_current_timer_slack(NonZeroU64::new(1))?;
    volunteer_for_oom_kill()
}

pub fn volunteer_for_oom_kill() -> io::Result<()> {
    std::fs::write("/proc/self/oom_score_adj", "1000")
}

/// Raises the soft limit on open files to `wanted`, as far as the hard limit lets it.
pub fn allow_open_files(wanted: u64) -> io::Result<()> {
    let mut limit = rustix::process::getrlimit(Resource::Nofile);
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted.min(limit.maximum.unwrap_or(wanted)));
        rustix::process::setrlimit(Resource::Nofile, limit)?;
    }
    Ok(())
}

fn usage(who: libc::c_int) -> libc::rusage {
    // SAFETY: all zeros is a valid `rusage`, and the kernel writes no more than one.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(who, &mut usage);
        usage
    }
}

/// CPU time of the calling thread and of the children that this process has waited for.
pub fn cpu_time() -> Duration {
    let times =
        [libc::RUSAGE_THREAD, libc::RUSAGE_CHILDREN].map(usage).map(|used| [used.ru_utime, used.ru_stime]);
    times.iter().flatten().map(|time| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000)).sum()
}

/// How often the calling thread has had to give its CPU to another.
pub fn preemptions() -> u64 {
    usage(libc::RUSAGE_THREAD).ru_nivcsw as u64
}

/// The cheapest call that always enters the kernel.
#[inline]
pub fn parent_id() -> i32 {
    rustix::process::Pid::as_raw(rustix::process::getppid())
}

/// Time since boot that the machine has spent suspended.
pub fn time_suspended() -> Duration {
    use rustix::time::{ClockId, clock_gettime};
    let [awake, all] = [ClockId::Monotonic, ClockId::Boottime].map(clock_gettime);
    (all - awake).try_into().unwrap_or_default()
}

/// Units per second of the CPU times in `/proc`.
pub fn ticks_per_second() -> u64 {
    rustix::param::clock_ticks_per_second()
}
