//! `troupe sample`.

use std::io::{self, IsTerminal, Write};
use std::num::NonZeroUsize;
use std::sync::Arc;

use clap::Args;

use super::output::{Result, has_reader};
use crate::console::say;
use crate::data::Codec;
use crate::format::printable;
use crate::generate::{Sampler, Sampling, TextInputs};
use crate::job::{Job, Override};
use crate::run::RunAt;
use crate::runner::{StoredRun, TrainedModel};
use crate::signature::LOGITS;

#[derive(Args)]
pub struct SampleCommand {
    /// The run folder; the newest checkpoint unless a step is given.
    #[arg(value_name = "RUN[@STEP]")]
    run: RunAt,
    /// What to answer, if the run trained on conversations, or else what to go on with.
    prompt: String,
    /// Stops after this many tokens, if the model has not ended sooner.
    #[arg(long, value_name = "N", default_value = "64")]
    max_tokens: NonZeroUsize,
    /// 0 takes the likeliest token each time; 1 draws from the model's own probabilities.
    #[arg(long, value_name = "T", default_value_t = 0.0, value_parser = temperature)]
    temperature: f64,
    /// Decides the draws.
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Goes on with the prompt as it is, with no chat template.
    #[arg(long)]
    raw: bool,
    /// Uses the chat template, whatever the run trained on.
    #[arg(long, conflicts_with = "raw")]
    chat: bool,
    /// Overrides a key of the run's job, such as `pipeline.devices`.
    #[arg(long = "set", value_name = "TABLE.KEY=VALUE")]
    overrides: Vec<Override>,
}

impl SampleCommand {
    pub fn run(self) -> Result {
        let run = StoredRun::open(&self.run, &self.overrides)?;
        let TrainedModel { model, trained } = run.trained_model()?;
        let job = run.job;
        let signature = model.signature();
        let has_logits = signature.outputs.iter().any(|name| name == LOGITS);
        let output = job.loss.output.clone().filter(|_| !has_logits).unwrap_or(LOGITS.into());
        let language = signature.language;
        let inputs = TextInputs::of(&model, &output)?;
        let codec = Codec::open(&job.data, language.as_ref())?;
        let mut tokens = codec.prompt(&self.prompt, self.is_chat(&job, &codec))?;

        // An ONNX file does not state its limit, but it took rows as long as those that it trained on.
        let limit =
            language.map(|x| x.position_limit).or(job.data.sequence_length.map(usize::from));
        let longest = tokens.len().saturating_add(self.max_tokens.get() - 1);
        let mut sampler = Sampler::new(Sampling {
            model: Arc::new(model),
            trained,
            inputs,
            output,
            longest: longest.min(limit.unwrap_or(usize::MAX)),
            temperature: self.temperature,
            seed: self.seed,
            precision: job.train.precision,
            placement: job.placement_of_one_replica()?,
            pipeline: job.pipeline,
        });

        let mut shown = codec.decode(&tokens);
        let seen = sampler.longest();
        let stop_tokens = codec.stop_tokens();
        let mut has_ended = false;
        for _ in 0..self.max_tokens.get() {
            let token = sampler.next(&tokens[tokens.len().saturating_sub(seen)..])?;
            has_ended = codec.is_end(token) || stop_tokens.contains(&token);
            tokens.push(token);
            if has_ended || !show(&codec.decode(&tokens), &mut shown)? {
                break;
            }
        }
        write("\n")?;
        if tokens.len() - 1 > seen {
            say(format_args!("note: the model saw only the last {seen} tokens at a time"));
        }
        if !has_ended {
            say(format_args!("note: the model had not ended; `--max-tokens` allows more"));
        }
        Ok(())
    }

    /// Whether to use the chat template: as the options say, or else as the run's data suggests.
    fn is_chat(&self, job: &Job, codec: &Codec) -> bool {
        if self.raw || self.chat || !codec.has_template() {
            return self.chat;
        }
        job.data.train.first().and_then(|file| codec.finds_chat_in(file).ok()).unwrap_or_else(|| {
            say(format_args!(
                "note: the run's data cannot be read, so the chat template is used; `--raw` leaves it out"
            ));
            true
        })
    }
}

fn temperature(text: &str) -> std::result::Result<f64, &'static str> {
    text.parse().ok().filter(|x| (0.0..=1e6).contains(x)).ok_or("it must be a number from 0 up")
}

/// Writes what `text` adds to `shown`, but for a character whose bytes have not all come.
fn show(text: &str, shown: &mut String) -> Result<bool> {
    let text = text.trim_end_matches(char::REPLACEMENT_CHARACTER);
    let same = text.chars().zip(shown.chars()).take_while(|(a, b)| a == b);
    let is_read = write(&text[same.map(|(x, _)| x.len_utf8()).sum()..]);
    text.clone_into(shown);
    is_read
}

/// Writes `text` at once, and says whether stdout still has a reader.
fn write(text: &str) -> Result<bool> {
    let mut out = io::stdout();
    // A program that reads the text gets it as the model wrote it.
    let text = if out.is_terminal() { printable(text) } else { text.to_owned() };
    has_reader(out.write_all(text.as_bytes()).and_then(|()| out.flush()))
}
