//! How the learning rate changes over a run. The formulas are those of Hugging Face's trainer.

use std::f64::consts::PI;

use miette::Diagnostic;
use thiserror::Error;

use super::settings::{RateCurve, Settings, SettingsError, require};

/// The factor on the learning rate at each update of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateSchedule {
    curve: RateCurve,
    /// The warm-up's length: a number of steps or, below 1, a share of the run.
    warmup: f64,
    /// The length of `wsd`'s decay, given in the same way.
    decay: f64,
    power: f64,
    /// The last rate, as a share of the highest.
    floor: f64,
}

/// The lengths of the warm-up and of the decay in one run, in steps.
struct Phases {
    warmup: f64,
    decay: f64,
}

/// A schedule whose phases do not fit in its run.
#[derive(Debug, Error, Diagnostic)]
pub enum ScheduleError {
    #[error(
        "`optimizer.warmup_steps` is {warmup}, but the run ends at step {steps}, so it would never \
         reach `optimizer.lr`"
    )]
    #[diagnostic(help(
        "lower it, or make it a share of the run, such as 0.03; `--stop-after` tries the first steps \
         of a longer run"
    ))]
    LongWarmup { warmup: f64, steps: u64 },
    #[error(
        "`optimizer.warmup_steps` gives the run's only step a rate of 0, so nothing would train"
    )]
    #[diagnostic(help("remove it, or make the run longer"))]
    NoRate,
    #[error(
        "`optimizer.warmup_steps` and `optimizer.decay_steps` take {warmup} and {decay} steps, but \
         the run ends at step {steps}"
    )]
    #[diagnostic(help("lower either, or make it a share of the run, such as 0.1"))]
    LongDecay { warmup: f64, decay: f64, steps: u64 },
}

impl RateSchedule {
    pub(super) fn new(settings: &Settings, lr: f64) -> Result<Self, SettingsError> {
        let curve = settings.lr_schedule;
        for (key, is_ignored, owner) in [
            ("power", settings.power.is_some() && curve != RateCurve::Polynomial, "polynomial"),
            ("decay_steps", settings.decay_steps.is_some() && curve != RateCurve::Wsd, "wsd"),
            ("min_lr", settings.min_lr != 0.0 && curve == RateCurve::Constant, "cosine"),
        ] {
            if is_ignored {
                return Err(SettingsError::Ignored { key, choice: "lr_schedule", owner });
            }
        }
        let power = settings.power().unwrap_or(1.0);
        let decay = settings.decay_steps().unwrap_or(0.0);
        for (key, x) in [("warmup_steps", settings.warmup_steps), ("decay_steps", decay)] {
            let is_length = x >= 0.0 && (x < 1.0 || x.fract() == 0.0);
            require(is_length, key, "a whole number of steps, or a share of the run below 1")?;
        }
        require(power.is_finite() && power > 0.0, "power", "a positive number")?;
        require((0.0..=lr).contains(&settings.min_lr), "min_lr", "between 0 and `optimizer.lr`")?;
        let floor = if settings.min_lr > 0.0 { settings.min_lr / lr } else { 0.0 };
        Ok(Self { curve, warmup: settings.warmup_steps, decay, power, floor })
    }

    /// Fails unless a run of `steps` has room for the warm-up and the decay.
    pub fn check_length(&self, steps: u64) -> Result<(), ScheduleError> {
        let Phases { warmup, decay } = self.phases(steps);
        if warmup > steps as f64 {
            Err(ScheduleError::LongWarmup { warmup, steps })
        } else if steps == 1 && self.factor(0, steps) == 0.0 {
            Err(ScheduleError::NoRate)
        } else if warmup + decay > steps as f64 {
            Err(ScheduleError::LongDecay { warmup, decay, steps })
        } else {
            Ok(())
        }
    }

    fn phases(&self, steps: u64) -> Phases {
        // Shares round up, as in transformers, but a run's only step is left to train at full rate.
        let divisible = if steps > 1 { steps as f64 } else { 0.0 };
        let in_steps =
            |length: f64| if length < 1.0 { (length * divisible).ceil() } else { length };
        Phases { warmup: in_steps(self.warmup), decay: in_steps(self.decay) }
    }

    /// The share of its rate that a group takes after `updates`, in a run of `steps`.
    pub fn factor(&self, updates: u64, steps: u64) -> f64 {
        let (k, n) = (updates as f64, steps as f64);
        let Phases { warmup, decay } = self.phases(steps);
        let since = |start: f64| ((k - start) / (n - start).max(1.0)).clamp(0.0, 1.0);
        let cosine = |x: f64| (1.0 + (PI * x).cos()) / 2.0;
        let above_floor = |x: f64| self.floor + (1.0 - self.floor) * x;
        match self.curve {
            RateCurve::Wsd if k < warmup => above_floor(k / warmup),
            _ if k < warmup => k / warmup,
            RateCurve::Constant => 1.0,
            RateCurve::Linear | RateCurve::Polynomial => {
                above_floor((1.0 - since(warmup)).powf(self.power))
            }
            RateCurve::Cosine => above_floor(cosine(since(warmup))),
            RateCurve::Wsd => above_floor(cosine(since((n - decay).max(warmup)))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(toml: &str) -> Result<RateSchedule, SettingsError> {
        RateSchedule::new(&toml::from_str(toml).unwrap(), 2.0)
    }

    #[test]
    fn each_curve_gives_transformers_factors() {
        for (settings, want) in [
            ("'constant'", [0.0, 0.5, 1.0, 1.0, 1.0]),
            ("'linear'", [0.0, 0.5, 1.0, 0.375, 0.125]),
            ("'cosine'\nmin_lr = 0.2", [0.0, 0.5, 1.0, 0.377792, 0.134254]),
            ("'polynomial'\nmin_lr = 0.2\npower = 2", [0.0, 0.5, 1.0, 0.226563, 0.114063]),
            ("'wsd'\nmin_lr = 0.2\ndecay_steps = 4", [0.1, 0.55, 1.0, 0.868198, 0.231802]),
        ] {
            for warmup in ["2", "0.15"] {
                let toml = format!("warmup_steps = {warmup}\nlr_schedule = {settings}");
                for (step, want) in [1, 2, 3, 8, 10].into_iter().zip(want) {
                    let got = schedule(&toml).unwrap().factor(step - 1, 10);
                    assert!((got - want).abs() < 1e-6, "{toml}: {got} at step {step}");
                }
            }
        }
    }

    #[test]
    fn a_share_of_a_run_of_one_step_is_no_warm_up() {
        let schedule = schedule("warmup_steps = 0.03\nlr_schedule = 'cosine'").unwrap();
        schedule.check_length(1).unwrap();
        assert_eq!(schedule.factor(0, 1), 1.0);
    }

    #[test]
    fn a_key_that_the_curve_would_ignore_or_that_is_out_of_range_is_refused() {
        for (toml, words) in [
            ("power = 2", "`optimizer.power` belongs to polynomial"),
            ("min_lr = 0.1", "`optimizer.min_lr` belongs to"),
            ("warmup_steps = 1.5", "`optimizer.warmup_steps` must be"),
            ("lr_schedule = 'cosine'\nmin_lr = 3", "`optimizer.min_lr` must be"),
        ] {
            assert!(schedule(toml).unwrap_err().to_string().contains(words), "{toml}");
        }
    }
}
