//! The life of a process that a launcher has started with others: all of them end together, with
//! one status and one message, even if some are stuck.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::thread;
use std::time::{Duration, Instant};

use super::controls::Controls;
use super::error::{Failure, Result, ending_of};
use crate::cluster::{Cluster, Ending, Launch};
use crate::console::say;
use crate::runtime::Stop;
use crate::train::Outcome;

/// How long a process may take to leave a job that has ended. It may be stuck in a driver.
const TIME_TO_LEAVE: Duration = Duration::from_secs(3);

const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// A process that has waited this long for the others says so.
const QUIET_WAIT: Duration = Duration::from_secs(5);

/// Does `work` as one of the launcher's processes, and exits as the whole job does. `timeout` is
/// the job's `pipeline.timeout`.
pub(super) fn run(
    launch: Launch,
    timeout: Duration,
    controls: Controls,
    work: impl FnOnce(&Cluster, Controls) -> Result<Outcome, Failure>,
) -> Result<Infallible, Failure> {
    let cluster = Cluster::new(launch, timeout, controls.stop.signal.clone())?;

    // From here on, a signal during loading ends all the processes, and not this one alone.
    let is_job_loading = Arc::new(AtomicBool::new(true));
    let watchdog = Watchdog {
        cluster: cluster.clone(),
        stop: controls.stop.clone(),
        is_job_loading: is_job_loading.clone(),
    };
    thread::spawn(move || watchdog.watch());
    controls.is_loading.store(false, Ordering::SeqCst);

    let result = work(&cluster, Controls { is_loading: is_job_loading, ..controls });
    exit(&cluster.leave(ending_of(result)))
}

/// Ends the process when the job has ended, while the runner's thread is loading, waiting or stuck.
struct Watchdog {
    cluster: Cluster,
    stop: Stop,
    is_job_loading: Arc<AtomicBool>,
}

impl Watchdog {
    fn watch(self) -> ! {
        let Self { cluster, stop, is_job_loading } = self;
        let mut remark_at = Some(Instant::now() + QUIET_WAIT);
        loop {
            if let Some(ending) = cluster.ending_within(WATCH_INTERVAL) {
                thread::sleep(TIME_TO_LEAVE);
                exit(ending);
            }
            if let Some(signal) = stop.signal()
                && is_job_loading.load(Ordering::SeqCst)
                && cluster.decides()
            {
                exit(&cluster.leave(ending_of(Ok(Outcome::Signalled(signal)))));
            }
            let is_remark_due = remark_at.take_if(|time| *time < Instant::now()).is_some();
            if is_remark_due && !cluster.have_all_joined() {
                let me = cluster.me();
                let count = cluster.processes();
                say(format_args!(
                    "{me} is waiting for all {count} processes to meet in the run folder"
                ));
            }
        }
    }
}

/// Exits without running exit handlers, since remote links and NCCL's own threads are still running.
fn exit(Ending { status, failure }: &Ending) -> ! {
    static SAID: Once = Once::new();
    SAID.call_once(|| failure.iter().for_each(|failure| say(format_args!("error: {failure}"))));
    signal_hook::low_level::exit(*status)
}
