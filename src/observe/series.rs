//! The Prometheus series: their names, labels and help.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use crossbeam::channel::{Receiver, unbounded};
use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Recorder};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};

use super::exposition::render;
use super::handles::{
    LinkMetrics, MemoryGauges, Observation, RateMetrics, RunMetrics, SpanFeed, StageMetrics,
    WatcherChannel,
};
use super::server::{self, Server};
use super::{ListenError, RunInfo, Scope, Settings, unix_seconds};
use crate::cluster::host_name;
use crate::plan::{Memory, Plan};
use crate::run::{Occupation, RunFolder};

/// The upper bounds of both histograms' buckets, in seconds.
const BUCKETS: [f64; 18] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0,
    100.0, 250.0, 500.0,
];

const METADATA: Metadata = Metadata::new(module_path!(), Level::INFO, None);

/// One run's series, served until the last clone is dropped. Its handles may outlive it.
#[derive(Clone)]
pub struct Metrics {
    /// The recorder is never installed as the global one, since several runs may share a process.
    recorder: Arc<PrometheusRecorder>,
    server: Option<Arc<Server>>,
    channel: Arc<WatcherChannel>,
    scope: Scope,
}

impl Metrics {
    /// Registers every series in `scope`, then serves them. `run` is the value of the `run` label.
    pub fn start(settings: &Settings, run: &str, scope: Scope) -> Result<Self, ListenError> {
        let builder = PrometheusBuilder::new().add_global_label("run", run);
        let recorder = builder.set_buckets(&BUCKETS).expect("there are buckets").build_recorder();
        let memory = vec![OnceLock::new(); scope.stages.len()];
        let channel = Arc::new(WatcherChannel { watcher: OnceLock::new(), memory });
        let mut metrics = Self { recorder: Arc::new(recorder), server: None, channel, scope };
        if metrics.scope.has_coordinator {
            // These have no value yet, and zero would read as one.
            let RunMetrics { eval_loss, eval_accuracy, eval_perplexity, .. } = metrics.run();
            [eval_loss, eval_accuracy, eval_perplexity]
                .iter()
                .for_each(|gauge| gauge.set(f64::NAN));
            metrics.rates().utilisation.set(f64::NAN);
        }
        for (index, stage) in metrics.scope.stages.iter().enumerate().filter(|x| x.1.is_here) {
            let device = Label::new("device", stage.device.to_string());
            let labels = [stage.labels("stage"), vec![device]].concat();
            metrics
                .gauge("troupe_stage_info", "Always 1; it names a stage's device.", &labels)
                .set(1);
            drop(metrics.stage(index));
        }
        metrics.scope.links.iter().for_each(|&stages| drop(metrics.link(stages)));

        let listener = server::bind(settings.listen, metrics.scope.local_rank)?;
        metrics.server = Some(Arc::new(Server::start(listener, metrics.recorder.handle())?));
        Ok(metrics)
    }

    /// Series that are not served, for a pipeline that leaves no run behind.
    pub fn unobserved(plan: &Plan) -> Result<Self, ListenError> {
        Self::start(&Settings::unobserved(), "", Scope::of(plan))
    }

    /// The host and port that Prometheus should scrape.
    pub fn target(&self) -> Option<String> {
        self.address().map(|address| match address.ip().is_unspecified() {
            true => format!("{}:{}", host_name(), address.port()),
            false => address.to_string(),
        })
    }

    /// Where `/metrics` is served, unless that is off.
    pub fn address(&self) -> Option<SocketAddr> {
        self.server.as_ref()?.address()
    }

    /// Serves the live page of this run beside the series.
    pub fn show(&self, run: &RunFolder) {
        self.server.iter().for_each(|server| server.show(run));
    }

    /// The text that a scraper gets.
    pub fn render(&self) -> String {
        render(&self.recorder.handle())
    }

    pub fn run(&self) -> RunMetrics {
        let gauge = |name, help| self.gauge(name, help, &[]);
        let counter = |name, help| self.counter(name, help, &[]);
        RunMetrics {
            step: gauge("troupe_step", "The last step that ended."),
            loss: gauge("troupe_loss", "The last step's loss."),
            grad_norm: gauge("troupe_grad_norm", "The last step's gradient norm, before clipping."),
            learning_rate: gauge("troupe_learning_rate", "The last step's learning rate."),
            samples: counter("troupe_samples_total", "Rows that training has read."),
            tokens: counter("troupe_tokens_total", "Tokens that training has read, less padding."),
            skipped_steps: counter("troupe_skipped_steps_total", "Steps that made no update."),
            step_seconds: self.histogram("troupe_step_duration_seconds", "Wall time of a step."),
            eval_loss: gauge("troupe_eval_loss", "The last evaluation's loss."),
            eval_accuracy: gauge("troupe_eval_accuracy_ratio", "The last evaluation's accuracy."),
            eval_perplexity: gauge("troupe_eval_perplexity", "The last evaluation's perplexity."),
            delay_seconds: [
                gauge("troupe_data_wait_seconds_total", "Time that stages waited for a batch."),
                gauge(
                    "troupe_checkpoint_wait_seconds_total",
                    "Time that checkpoints held them up.",
                ),
                gauge("troupe_eval_seconds_total", "Time that evaluations took."),
            ],
            checkpoint_seconds: self
                .histogram("troupe_checkpoint_duration_seconds", "Wall time to save a checkpoint."),
            checkpoint_step: gauge("troupe_checkpoint_step", "The newest checkpoint's step."),
            checkpoint_time: gauge(
                "troupe_checkpoint_timestamp_seconds",
                "When the newest checkpoint was saved, in Unix time; 0 if there is none.",
            ),
            mirror_step: gauge("troupe_mirror_step", "The step of the mirror's newest checkpoint."),
            channel: self.channel.clone(),
        }
    }

    /// The handle of the stage with this index in the plan. A stage in another process has no
    /// series here, but its spans still reach the watcher.
    pub fn stage(&self, index: usize) -> StageMetrics {
        let stage = &self.scope.stages[index];
        let gauge = |name, help, more: Option<Label>| match stage.is_here {
            true => self.gauge(
                name,
                help,
                &Vec::from_iter(stage.labels("stage").into_iter().chain(more)),
            ),
            false => Gauge::noop(),
        };
        let seconds = |kind: Occupation| {
            if kind == Occupation::Wait {
                let help = "Time that a stage's device has had nothing to do.";
                return gauge("troupe_stage_wait_seconds_total", help, None);
            }
            let help = "Time that a stage's device has spent working.";
            gauge("troupe_stage_busy_seconds_total", help, Some(Label::new("pass", kind.name())))
        };
        let memory = |kind: &'static str| {
            let help = "Memory that a stage holds on its device.";
            gauge("troupe_stage_memory_bytes", help, Some(Label::new("kind", kind)))
        };
        StageMetrics {
            index,
            seconds: Occupation::ALL.map(seconds),
            memory_bytes: MemoryGauges {
                weights: memory("weights"),
                gradients: memory("gradients"),
                optimizer: memory("optimizer"),
                activations: memory("activations"),
                workspace: memory("workspace"),
            },
            channel: self.channel.clone(),
        }
    }

    /// The handle of the link between two stages. The sender's process counts the bytes, and only a
    /// process that has both ends can see the queue.
    pub fn link(&self, stages: [usize; 2]) -> LinkMetrics {
        let [from, to] = stages.map(|index| &self.scope.stages[index]);
        let ends = [from.labels("from"), vec![Label::new("to", to.stage.to_string())]].concat();
        let mut link = LinkMetrics { bytes: Counter::noop(), queued: Gauge::noop() };
        if from.is_here {
            let help = "Bytes that one stage has sent to another.";
            link.bytes = self.counter("troupe_link_bytes_total", help, &ends);
        }
        if from.is_here && to.is_here {
            let help = "Parcels that one stage has sent and another has yet to take.";
            link.queued = self.gauge("troupe_link_queued_parcels", help, &ends);
        }
        link
    }

    /// From here on, the stages' spans also go to the feed. A process has a feed or a watcher,
    /// never both.
    pub fn span_feed(&self) -> SpanFeed {
        SpanFeed(self.subscribe())
    }

    pub(super) fn rates(&self) -> RateMetrics {
        let gauge = |name, help| self.gauge(name, help, &[]);
        RateMetrics {
            flops: gauge("troupe_flops_per_second", "Recent FLOP/s of matrix products."),
            utilisation: gauge("troupe_utilisation_ratio", "That rate over the devices' peak."),
            idle: gauge("troupe_idle_ratio", "The share of recent time that the stages waited."),
            remaining: gauge("troupe_remaining_seconds", "Time to the end, at the recent pace."),
        }
    }

    /// Adds the series that stay the same for as long as the process trains.
    pub(super) fn describe(&self, RunInfo { plan, model, precision, total_steps, .. }: &RunInfo) {
        let labels = [
            Label::new("version", env!("CARGO_PKG_VERSION")),
            Label::new("model", model.clone()),
            Label::new("precision", precision.clone()),
            Label::new("schedule", plan.schedule.kind.to_string()),
            Label::new("stages", plan.pipeline().len().to_string()),
            Label::new("replicas", plan.replicas().to_string()),
        ];
        self.gauge("troupe_run_info", "Always 1; its labels describe the run.", &labels).set(1);
        self.gauge("troupe_planned_steps", "The job's last step.", &[]).set(*total_steps as f64);
        let help = "When this process began to train, in Unix time.";
        self.gauge("troupe_start_timestamp_seconds", help, &[]).set(unix_seconds());
    }

    /// From here on, what the handles record also goes to this receiver.
    pub(super) fn subscribe(&self) -> Receiver<Observation> {
        let (sender, receiver) = unbounded();
        self.channel.watcher.set(sender).expect("a run has one watcher");
        receiver
    }

    pub(super) fn memory(&self) -> Vec<Memory> {
        self.channel.memory.iter().map(|memory| memory.get().copied().unwrap_or_default()).collect()
    }

    fn gauge(&self, name: &'static str, help: &'static str, labels: &[Label]) -> Gauge {
        self.recorder.describe_gauge(name.into(), None, help.into());
        self.recorder.register_gauge(&Key::from_parts(name, labels.to_vec()), &METADATA)
    }

    fn counter(&self, name: &'static str, help: &'static str, labels: &[Label]) -> Counter {
        self.recorder.describe_counter(name.into(), None, help.into());
        self.recorder.register_counter(&Key::from_parts(name, labels.to_vec()), &METADATA)
    }

    fn histogram(&self, name: &'static str, help: &'static str) -> Histogram {
        self.recorder.describe_histogram(name.into(), None, help.into());
        self.recorder.register_histogram(&Key::from_name(name), &METADATA)
    }
}

/// The content of targets.json, for Prometheus's file discovery, from each rank's
/// [`Metrics::target`].
pub fn targets(by_rank: impl IntoIterator<Item = Option<String>>) -> String {
    let group = |(rank, target): (usize, Option<String>)| {
        Some(serde_json::json!({ "targets": [target?], "labels": { "rank": rank.to_string() } }))
    };
    let groups = serde_json::Value::from_iter(by_rank.into_iter().enumerate().filter_map(group));
    format!("{groups:#}\n")
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::device::DeviceId;
    use crate::observe::scope::StageInfo;
    use crate::observe::{Span, SpanLabel};
    use crate::run::StepRecord;

    fn start(run: &str) -> Metrics {
        let stage = |stage| StageInfo {
            stage,
            replica: None,
            tensor_rank: None,
            device: DeviceId::Cpu,
            is_here: true,
        };
        let stages = [0, 1].map(stage).into();
        let links = [[0, 1]].into();
        let scope = Scope { stages, links, has_coordinator: true, local_rank: 0 };
        Metrics::start(&Settings::unobserved(), run, scope).unwrap()
    }

    #[test]
    fn every_series_exists_from_the_start_with_its_type_help_and_run() {
        let page = start("digits").render();
        let mut types: Vec<_> =
            page.lines().filter_map(|line| line.strip_prefix("# TYPE ")).collect();
        types.sort_unstable();
        insta::assert_snapshot!(types.join("\n"), @r"
        troupe_checkpoint_duration_seconds histogram
        troupe_checkpoint_step gauge
        troupe_checkpoint_timestamp_seconds gauge
        troupe_checkpoint_wait_seconds_total counter
        troupe_data_wait_seconds_total counter
        troupe_eval_accuracy_ratio gauge
        troupe_eval_loss gauge
        troupe_eval_perplexity gauge
        troupe_eval_seconds_total counter
        troupe_flops_per_second gauge
        troupe_grad_norm gauge
        troupe_idle_ratio gauge
        troupe_learning_rate gauge
        troupe_link_bytes_total counter
        troupe_link_queued_parcels gauge
        troupe_loss gauge
        troupe_mirror_step gauge
        troupe_remaining_seconds gauge
        troupe_samples_total counter
        troupe_skipped_steps_total counter
        troupe_stage_busy_seconds_total counter
        troupe_stage_info gauge
        troupe_stage_memory_bytes gauge
        troupe_stage_wait_seconds_total counter
        troupe_step gauge
        troupe_step_duration_seconds histogram
        troupe_tokens_total counter
        troupe_utilisation_ratio gauge
        ");
        assert_eq!(page.matches("# HELP ").count(), types.len());
        for sample in page.lines().filter(|line| line.starts_with("troupe_")) {
            let is_blank =
                sample.ends_with(" 0") || sample.ends_with(" NaN") || sample.contains("_info{");
            assert!(sample.contains(r#"{run="digits""#) && is_blank, "{sample}");
        }
    }

    #[test]
    fn handles_record_into_their_own_run() {
        let metrics = start("a");
        let other = start("b");
        for step in [1, 2] {
            let record = StepRecord {
                step,
                loss: 1.5,
                grad_norm: 3.0,
                lr: 0.1,
                step_seconds: 0.25,
                skipped: step == 2,
                loss_scale: None,
                rows: 4,
                tokens: Some(32),
            };
            metrics.run().step(&record);
            let label = SpanLabel {
                kind: Occupation::Backward,
                step: Some(step),
                action: None,
                nccl: None,
            };
            let start = Instant::now();
            let end = start + Duration::from_millis(125);
            metrics.stage(1).record(vec![Span { label, start, end }]);
            metrics.stage(1).set_memory(Memory { optimizer: 640, ..Memory::default() });
            metrics.link([0, 1]).sending(100);
        }
        metrics.link([0, 1]).received();
        let page = metrics.render();
        for sample in [
            r#"troupe_step{run="a"} 2"#,
            r#"troupe_tokens_total{run="a"} 64"#,
            r#"troupe_skipped_steps_total{run="a"} 1"#,
            r#"troupe_step_duration_seconds_sum{run="a"} 0.5"#,
            r#"troupe_stage_busy_seconds_total{run="a",stage="1",pass="backward"} 0.25"#,
            r#"troupe_stage_memory_bytes{run="a",stage="1",kind="optimizer"} 640"#,
            r#"troupe_link_bytes_total{run="a",from="0",to="1"} 200"#,
            r#"troupe_link_queued_parcels{run="a",from="0",to="1"} 1"#,
        ] {
            assert!(page.lines().any(|line| line == sample), "{sample} is not in\n{page}");
        }
        assert!(other.render().contains("troupe_step{run=\"b\"} 0\n"));
    }
}
