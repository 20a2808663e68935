//! What this process holds, as Linux's `/proc` tells it.

use std::fs;

/// The most memory that was ever resident, in MiB.
pub(crate) fn peak_memory() -> f64 {
    let status = fs::read_to_string("/proc/self/status").expect("this benchmark needs Linux");
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    peak.unwrap().trim().parse::<f64>().unwrap() / 1024.0
}

pub(crate) fn open_sockets() -> usize {
    let descriptors = fs::read_dir("/proc/self/fd").expect("this benchmark needs Linux");
    descriptors
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
        .filter(|target| target.to_string_lossy().starts_with("socket:"))
        .count()
}
