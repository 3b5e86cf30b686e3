//! The series as text, in Prometheus's exposition format.

use metrics_exporter_prometheus::PrometheusHandle;

/// Renders every series. The `metrics` crate's counters hold only whole numbers, so totals of
/// seconds are kept in gauges that never fall, and are given their true type here.
pub(super) fn render(handle: &PrometheusHandle) -> String {
    handle.render().replace("_seconds_total gauge\n", "_seconds_total counter\n")
}
