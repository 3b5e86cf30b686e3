//! The real runtime against the simulator: eight stages whose passes only sleep, so that they fit
//! on any machine. Prints each schedule's measured and simulated idle share.

use std::collections::HashMap;
use std::ptr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use troupe::compile::{Pass, Program};
use troupe::device::{
    Arenas, Bound, Buffer, BusyInterval, BusyIntervals, Device, DeviceId, Loaded, Region, Result,
    TransferBuffer,
};
use troupe::job::JobSource;
use troupe::observe::Metrics;
use troupe::plan::{Plan, Schedule, ScheduleKind, Simulator, StagePlan};
use troupe::runtime::Start;
use troupe::train::Engine;

const STAGES: usize = 8;
const MICRO_BATCHES: usize = 32;
/// What a whole stage takes for each of its forward, backward and weight gradient passes.
const PASS: Duration = Duration::from_millis(10);
const STEPS: u64 = 5;

fn main() -> miette::Result<()> {
    println!("schedule     measured  simulated");
    for kind in ScheduleKind::ALL {
        let settings = [
            format!("pipeline={{ devices = ['cpu'], stages = {STAGES}, schedule = '{kind}' }}"),
            format!("train.batch_size={MICRO_BATCHES}"),
            "train.micro_batch_size=1".into(),
            "metrics.listen=off".into(),
        ];
        let overrides = settings.map(|x| x.parse().expect("it is a setting"));
        let job = JobSource::file("tests/zoo/gpt2/job.toml").with(overrides).load()?;
        let placement = job.placement()?;
        let mut setup = job.resolve()?.plan(&placement)?.setup;
        setup.open_device = StandIn::open;

        let plan = setup.plan.clone();
        let seconds = durations(&plan.schedule).map(|time| time.as_secs_f64());
        let simulator = Simulator::new(&plan.schedule, &[]).expect("no schedule deadlocks");
        let simulated = simulator.play(&vec![seconds; plan.schedule.chunks]).step_seconds();
        let metrics = Metrics::unobserved(&plan)?;
        // The first step fills the pipeline and the last drains it, which `async` does only once.
        let trainer = Engine::start(setup, Start::default(), &metrics)?;
        let steps = trainer.steps(STEPS)?;
        // Stages count a command's time after they answer it, but before they take the next.
        trainer.with_weights(|_| ())?;
        let steady = &steps[1..steps.len() - 1];
        let measured =
            steady.iter().map(|step| step.step_seconds).sum::<f64>() / steady.len() as f64;

        // Sleeps overrun, so the measured share is of the time that they really took.
        let page = metrics.render();
        let series =
            page.lines().filter(|line| line.starts_with("troupe_stage_busy_seconds_total"));
        let busy: f64 =
            series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum();
        let busy = busy / (STAGES as u64 * STEPS) as f64;
        let ideal = 3.0 * PASS.as_secs_f64() * MICRO_BATCHES as f64;
        let [measured, simulated] =
            [busy / measured, ideal / simulated].map(|share| 100.0 * (1.0 - share));
        println!("{:<12} {measured:>7.1}% {simulated:>9.1}%", kind.to_string());
    }
    Ok(())
}

/// The time of each pass of one chunk.
fn durations(schedule: &Schedule) -> [Duration; 3] {
    let shares = if schedule.kind.splits_backward() { [1, 1, 1] } else { [1, 2, 0] };
    shares.map(|share| PASS * share / (schedule.chunks / STAGES) as u32)
}

/// A CPU that sleeps in place of each pass, and does all else as usual.
struct StandIn {
    cpu: Box<dyn Device>,
    plan: Arc<StagePlan>,
    durations: [Duration; 3],
    /// How long to sleep for each program that is a pass.
    loaded: HashMap<Loaded, Duration>,
    bound: HashMap<Bound, Duration>,
    intervals: Vec<BusyInterval>,
}

impl StandIn {
    fn open(plan: &Plan, stage: usize) -> Result<Box<dyn Device>> {
        let (cpu, durations) = (DeviceId::Cpu.open(1)?, durations(&plan.schedule));
        let (plan, (loaded, bound, intervals)) = (plan.stages[stage].clone(), Default::default());
        Ok(Box::new(Self { cpu, plan, durations, loaded, bound, intervals }))
    }

    fn duration(&self, program: &Program) -> Option<Duration> {
        let chunks = || self.plan.chunks.values();
        let is_its = |&pass: &Pass| chunks().any(|x| ptr::eq(x.entries[0].program(pass), program));
        Pass::ALL.into_iter().find(is_its).map(|pass| self.durations[pass as usize])
    }
}

impl Device for StandIn {
    fn run(&mut self, program: Bound) -> Result<()> {
        let Some(&duration) = self.bound.get(&program) else { return self.cpu.run(program) };
        let began = Instant::now();
        std::thread::sleep(duration);
        self.intervals.push(began..Instant::now());
        Ok(())
    }

    fn take_intervals(&mut self) -> Result<BusyIntervals<'_>> {
        self.intervals.extend(self.cpu.take_intervals()?);
        self.intervals.sort_by_key(|interval| interval.start);
        Ok(self.intervals.drain(..))
    }

    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.cpu.allocate(bytes)
    }

    fn load(&mut self, programs: &[&Program]) -> Result<Vec<Loaded>> {
        let loaded = self.cpu.load(programs)?;
        for (program, &loaded) in programs.iter().zip(&loaded) {
            self.loaded.extend(self.duration(program).map(|duration| (loaded, duration)));
        }
        Ok(loaded)
    }

    fn require_determinism(&mut self) {}

    fn bind(&mut self, program: Loaded, arenas: &Arenas) -> Result<Bound> {
        let bound = self.cpu.bind(program, arenas)?;
        self.bound.extend(self.loaded.get(&program).map(|&duration| (bound, duration)));
        Ok(bound)
    }

    fn time_tasks(&mut self, program: Bound) -> Result<Vec<f64>> {
        self.cpu.time_tasks(program)
    }

    fn upload(&mut self, bytes: &[u8], to: Region) -> Result<()> {
        self.cpu.upload(bytes, to)
    }

    fn download(&mut self, from: Region, bytes: &mut [u8]) -> Result<()> {
        self.cpu.download(from, bytes)
    }

    unsafe fn lend(&mut self, region: Region) -> Result<bytes::Bytes> {
        // SAFETY: it asks what the caller promises.
        unsafe { self.cpu.lend(region) }
    }

    fn pack(&mut self, from: &[Region], transfer_buffer: &mut TransferBuffer) -> Result<()> {
        self.cpu.pack(from, transfer_buffer)
    }

    fn unpack(&mut self, transfer_buffer: &mut TransferBuffer, to: &[Region]) -> Result<()> {
        self.cpu.unpack(transfer_buffer, to)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.cpu.synchronize()
    }

    fn workspace_bytes(&self) -> usize {
        self.cpu.workspace_bytes()
    }
}
