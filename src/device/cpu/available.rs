//! How much of the host's memory a process could take.

use std::fs::read_to_string;
use std::path::Path;

/// Where a control group states its limit and its use, in each version of cgroups.
struct CgroupFiles {
    /// The controller's name in `/proc/self/cgroup`, which is also its folder.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
}

const CGROUPS: [CgroupFiles; 2] = [
    CgroupFiles { controller: "", limit: "memory.max", usage: "memory.current" },
    CgroupFiles {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
    },
];

/// The memory that this process could take without swapping, and within the limits of its control
/// groups. Only Linux reports it; elsewhere this is `u64::MAX`.
pub fn free_bytes() -> u64 {
    free_bytes_under(Path::new("/"))
}

fn free_bytes_under(root: &Path) -> u64 {
    let of_machine = field(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let mut least = of_machine.unwrap_or(u64::MAX);
    for line in memberships.lines() {
        let Some((controller, group)) = line.split_once(':').and_then(|x| x.1.split_once(":/"))
        else {
            continue;
        };
        for files in CGROUPS.iter().filter(|files| files.controller == controller) {
            let mount = root.join("sys/fs/cgroup").join(controller);
            let room = Path::new(group).ancestors().filter_map(|x| files.room_in(&mount.join(x)));
            least = room.fold(least, u64::min);
        }
    }
    least
}

impl CgroupFiles {
    /// `None` if the group has no limit. The cache of files counts as free, since it gives way.
    fn room_in(&self, group: &Path) -> Option<u64> {
        let number = |file| read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
        let cached = ["active_file", "inactive_file"].map(|x| field(&group.join("memory.stat"), x));
        let used = number(self.usage).unwrap_or(0).saturating_sub(cached.iter().flatten().sum());
        Some(number(self.limit)?.saturating_sub(used))
    }
}

/// The number on the line of `file` whose first word is `name`.
fn field(file: &Path, name: &str) -> Option<u64> {
    read_to_string(file).ok()?.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|&word| word == name).and(words.next())?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_tightest_enclosing_cgroup_bounds_the_free_memory() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   50 kB\n");
        write("proc/self/cgroup", "0::/jobs/7\n");
        write("sys/fs/cgroup/jobs/7/memory.max", "max\n");
        assert_eq!(free_bytes_under(root.path()), 50 << 10);

        write("sys/fs/cgroup/jobs/memory.max", "9000\n");
        write("sys/fs/cgroup/jobs/memory.current", "5000\n");
        write(
            "sys/fs/cgroup/jobs/memory.stat",
            "anon 2000\nactive_file 1000\ninactive_file 2000\n",
        );
        assert_eq!(free_bytes_under(root.path()), 7000);
    }
}
