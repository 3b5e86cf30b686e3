//! `troupe inspect`.

use std::fs::File;
use std::io::{BufRead, BufReader};

use clap::Args;
use miette::miette;

use super::output::{Result, print};
use crate::run::{Inspection, RunAt, Statistics};

#[derive(Args)]
pub struct InspectCommand {
    /// The run folder; the last step that was inspected unless a step is given.
    #[arg(value_name = "RUN[@STEP]")]
    run: RunAt,
}

impl InspectCommand {
    pub fn run(self) -> Result {
        let Inspection { step, layers, weights } = self.find()?;
        let heads = |heads: &[&str]| String::from_iter(heads.iter().map(|x| format!("{x:>11}")));
        let side = heads(&["mean", "std", "largest", "not finite"]);
        print(format_args!(
            "step {step}\n\n{:^44}{:^44}\n{side}{side}  layer",
            "output", "gradient"
        ))?;
        for layer in layers {
            let [output, gradient] = [Some(layer.output), layer.gradient].map(|x| x.map(columns));
            let [output, gradient] = [output, gradient].map(Option::unwrap_or_default);
            print(format_args!("{output}{gradient:44}  {}", layer.layer.escape_debug()))?;
        }
        print(format_args!("\n{}  weight", heads(&["norm", "gradient", "update", "ratio"])))?;
        for x in weights {
            let norms = [x.norm, x.grad_norm, x.update_norm, x.update_ratio].map(column).concat();
            print(format_args!("{norms}  {}", x.name.escape_debug()))?;
        }
        Ok(())
    }

    /// The last record of the step that is asked for. A line that does not parse is skipped, since a
    /// live run's last one may be torn.
    fn find(&self) -> Result<Inspection> {
        let path = self.run.folder.inspections();
        let lines = File::open(&path)
            .into_iter()
            .flat_map(|file| BufReader::new(file).lines().map_while(std::io::Result::ok));
        let records = lines.filter_map(|line| serde_json::from_str::<Inspection>(&line).ok());
        let found = records.filter(|x| self.run.step.is_none_or(|step| step == x.step)).last();
        let wanted = self.run.step.map_or("no step".into(), |step| format!("no step {step}"));
        let help = "train with `--set metrics.inspect_every=N`, which a resumed run may add";
        Ok(found.ok_or_else(|| miette!(help = help, "{} holds {wanted}", path.display()))?)
    }
}

fn columns(x: Statistics) -> String {
    let largest = x.min.zip(x.max).map(|(min, max)| max.max(-min));
    format!("{}{:>11}", [x.mean, x.std, largest].map(column).concat(), x.nan + x.infinite)
}

fn column(number: Option<f64>) -> String {
    number.map_or(format!("{:>11}", "-"), |x| format!("{x:>11.2e}"))
}
