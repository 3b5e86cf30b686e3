//! What `torchrun` or `srun` tells a process about its place in a job.

use std::{fs, process};

use super::error::{ClusterError, Result};

/// The most processes in a job. It is far more than the coordinator can serve, so a larger number
/// is a typing error.
const MOST_PROCESSES: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub rank: usize,
    pub processes: usize,
    /// The process's rank among those on its machine.
    pub local_rank: usize,
    /// The name by which other machines reach rank 0's machine. `None` if the job has only one
    /// machine.
    pub first_host: Option<String>,
    /// A name that all the processes of one launch share. It usually differs between launches, but
    /// need not.
    pub name: String,
}

/// The names of one launcher's variables.
struct Launcher {
    rank: &'static str,
    processes: &'static str,
    local_rank: &'static str,
    /// This variable equals `processes` if all the processes share a machine.
    local_processes: &'static str,
    hosts: &'static str,
    name: [&'static str; 2],
    /// A variable that is set in an interactive shell, which inherits the other variables.
    terminal: Option<&'static str>,
}

/// The launchers that troupe knows. torchrun comes first, since it often runs under `srun`.
const LAUNCHERS: [Launcher; 2] = [
    Launcher {
        rank: "RANK",
        processes: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        local_processes: "LOCAL_WORLD_SIZE",
        hosts: "MASTER_ADDR",
        name: ["TORCHELASTIC_RUN_ID", "MASTER_PORT"],
        terminal: None,
    },
    Launcher {
        rank: "SLURM_PROCID",
        // A batch script has SLURM_NTASKS too, though only `srun` starts that many.
        processes: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        local_processes: "SLURM_STEP_TASKS_PER_NODE",
        hosts: "SLURM_STEP_NODELIST",
        name: ["SLURM_JOB_ID", "SLURM_STEP_ID"],
        terminal: Some("SLURM_PTY_PORT"),
    },
];

impl Launch {
    /// The launch that `variable` describes, or `None` for a process that is by itself. `variable`
    /// reads the environment.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_used = |x: &&Launcher| variable(x.rank).and(variable(x.processes)).is_some();
        let Some(names) = LAUNCHERS.iter().find(is_used) else { return Ok(None) };
        let is_task = || variable("SLURM_TASK_PID").is_some_and(|task| is_batch_task(&task));
        if names.terminal.and_then(&variable).is_some() && !is_task() {
            return Ok(None);
        }
        let unusable = |name, wanted: String| ClusterError::Variable {
            name,
            value: variable(name).map_or("not set".into(), |value| format!("`{value}`")),
            wanted,
        };
        let number = |name, range: std::ops::RangeInclusive<usize>| {
            let value = variable(name).map_or(Some(0), |value| value.trim().parse().ok());
            let wanted = || format!("a number from {} to {}", range.start(), range.end());
            value.filter(|value| range.contains(value)).ok_or_else(|| unusable(name, wanted()))
        };
        let processes = number(names.processes, 1..=MOST_PROCESSES)?;
        if processes == 1 {
            return Ok(None);
        }
        let first_host = || {
            let host = variable(names.hosts).map(|hosts| first_of(&hosts));
            let host = host.filter(|host| !host.is_empty());
            host.ok_or_else(|| unusable(names.hosts, "the name of rank 0's machine".into()))
        };
        let is_one_machine = variable(names.local_processes) == variable(names.processes);
        Ok(Some(Self {
            rank: number(names.rank, 0..=processes - 1)?,
            processes,
            local_rank: number(names.local_rank, 0..=processes - 1)?,
            first_host: (!is_one_machine).then(first_host).transpose()?,
            name: names.name.map(|name| variable(name).unwrap_or_default()).join(" "),
        }))
    }
}

/// Whether the process that `srun` started is this one, or a wrapper that reads no terminal. The
/// tasks of an `srun` that was typed in an interactive shell inherit that shell's variables.
fn is_batch_task(pid: &str) -> bool {
    let input = fs::read_link(format!("/proc/{pid}/fd/0"));
    pid == process::id().to_string() || input.is_ok_and(|input| !input.starts_with("/dev/pts"))
}

/// The first name of a packed list: `gpu03` of `gpu[03-05,09],cpu1`. An IPv6 address stays whole.
fn first_of(hosts: &str) -> String {
    if hosts.contains(':') {
        return hosts.trim_matches(['[', ']']).into();
    }
    let mut first = String::new();
    let mut is_in_range = false;
    let mut is_past_its_start = false;
    for letter in hosts.trim().chars() {
        match letter {
            '[' | ']' => (is_in_range, is_past_its_start) = (letter == '[', false),
            ',' | '-' if is_in_range => is_past_its_start = true,
            ',' => break,
            _ if is_past_its_start => {}
            _ => first.push(letter),
        }
    }
    first
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<Option<Launch>> {
        let pairs = || variables.split(' ').filter_map(|pair| pair.split_once('='));
        Launch::read(|name| pairs().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    }

    const SRUN: &str = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 \
                        SLURM_STEP_TASKS_PER_NODE=8(x2) SLURM_STEP_NODELIST=gpu[03-04]";

    #[test]
    fn either_launcher_is_read_and_torchrun_wins() {
        let launch = |rank, processes, local_rank, host: Option<&str>| {
            Some(Launch {
                rank,
                processes,
                local_rank,
                first_host: host.map(String::from),
                name: " ".into(),
            })
        };
        assert_eq!(read(SRUN).unwrap(), launch(9, 16, 1, Some("gpu03")));
        let torchrun = "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a";
        assert_eq!(read(&format!("{SRUN} {torchrun}")).unwrap(), launch(1, 2, 1, None));
    }

    #[test]
    fn one_process_and_a_batch_script_are_by_themselves() {
        for variables in ["", "RANK=3", "RANK=0 WORLD_SIZE=1", "SLURM_PROCID=0 SLURM_NTASKS=8"] {
            assert_eq!(read(variables).unwrap(), None, "{variables}");
        }
    }

    #[test]
    fn a_command_in_an_interactive_shell_is_by_itself_unless_srun_starts_it() {
        let shell = format!("{SRUN} SLURM_PTY_PORT=40123");
        assert_eq!(read(&shell).unwrap(), None);
        let task = format!("{shell} SLURM_TASK_PID={}", process::id());
        assert_eq!(read(&task).unwrap(), read(SRUN).unwrap());
    }

    #[test]
    fn an_unusable_variable_is_named() {
        let message = |variables| read(variables).unwrap_err().to_string();
        assert!(message("RANK=2 WORLD_SIZE=2").contains("RANK is `2`"));
        assert!(message("RANK=0 WORLD_SIZE=two").contains("WORLD_SIZE is `two`"));
        assert!(message("RANK=0 WORLD_SIZE=2").contains("MASTER_ADDR is not set"));
    }

    #[test]
    fn a_packed_list_gives_its_first_host() {
        for (hosts, first) in [
            ("gpu[03-05,09],cpu1", "gpu03"),
            ("a-1,b[2-3]", "a-1"),
            ("rack[7,9]-node[01-04].example", "rack7-node01.example"),
            ("10.0.0.1", "10.0.0.1"),
            ("[fd00::1]", "fd00::1"),
        ] {
            assert_eq!(first_of(hosts), first);
        }
    }
}
