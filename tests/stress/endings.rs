//! What the folder and the report say of a run that failed or was killed.

use serde_json::Value;

use crate::jobs::small;
use crate::project::Project;

impl Project {
    pub fn status(&self, run: &str) -> Value {
        serde_json::from_str(&self.read(&format!("{run}/status.json"))).unwrap()
    }

    fn report(&self, run: &str) -> String {
        self.troupe(&format!("report {run}"), &[]);
        self.read(&format!("{run}/report.html"))
    }
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "needs fault injection")]
fn a_failed_run_says_why_and_has_no_time_left() {
    let project = small().with(&["checkpoint.every=2"]);
    for activity in ["the update of step 5", "start-up"] {
        project.start_with_fault(&format!("panic:1:{activity}"), "run", &[]).end().assert(1, &[]);
        let cause = format!("stage 1 on cpu panicked during {activity}: an injected panic");
        let status = project.status("run");
        assert!(status["state"] == "failed" && status["seconds_left"] == 0.0, "{status}");
        assert!(status["error"].as_str().unwrap().starts_with(&cause), "{status}");
        let report = project.report("run");
        assert!(report.contains(&cause) && !report.contains("more to go"));
    }
    project.train("run", &[]);
    assert_eq!(project.status("run").get("error"), None);
}

#[test]
fn the_report_of_a_killed_run_says_so() {
    let project = small().with(&["train.steps=1000000000"]);
    let mut trainer = project.start("run", &[]);
    trainer
        .wait_until(|_| project.last_step("run") > 0 && project.path("run/status.json").exists());
    assert!(project.report("run").contains(">running<"));
    trainer.kill();
    let report = project.report("run");
    assert!(report.contains(">killed<") && !report.contains("Time left"));
    assert!(!report.contains("more to go"));
}
