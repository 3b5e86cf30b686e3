//! `troupe report`.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use miette::miette;

use super::output::{Result, print};
use crate::observe::Page;
use crate::run::{RunFolder, write_atomically};
use crate::runner::failed;

#[derive(Args)]
pub struct ReportCommand {
    /// The run folder. The run may still be training.
    run: PathBuf,
    /// The file to write [default: report.html in the run folder].
    #[arg(long, value_name = "FILE")]
    to: Option<PathBuf>,
    /// Replaces a page that is not a report of troupe's.
    #[arg(long)]
    overwrite: bool,
}

impl ReportCommand {
    pub fn run(self) -> Result {
        let run = RunFolder::new(&self.run);
        if !run.metrics().is_file() {
            let help = "name the folder that `troupe train` wrote, such as `runs/job`";
            let path = self.run.display();
            return Err(miette!(help = help, "{path} is not a run: it has no metrics.jsonl").into());
        }
        let to = self.to.unwrap_or_else(|| self.run.join("report.html"));
        require_free(&to, self.overwrite)?;
        let document = Page::report(run).render()?;
        write_atomically(&to, document.html.as_bytes()).map_err(failed)?;
        print(to.display())
    }
}

/// Fails unless `to` could name a page, and holds nothing but an earlier report.
fn require_free(to: &Path, overwrite: bool) -> Result {
    const TITLE_END: &str = "· troupe</title>";
    let is_page =
        to.extension().map(|x| ["html", "htm"].iter().any(|end| x.eq_ignore_ascii_case(end)));
    let is_report = || fs::read_to_string(to).is_ok_and(|html| html.contains(TITLE_END));
    let naming = "`--to` names the file to write, such as `report.html`";
    let (problem, help) = match is_page {
        Some(true) if to.exists() && !overwrite && !is_report() => {
            ("exists, and is not a report", "choose another path, or replace it with `--overwrite`")
        }
        Some(true) => return Ok(()),
        _ if to.exists() => ("exists, and is not an .html file", naming),
        Some(false) => ("names another format, but a report is HTML", naming),
        None => return Ok(()),
    };
    Err(miette!(help = help, "{} {problem}", to.display()).into())
}
