//! Draws curves with `plotters`.
//!
//! A chart is a stack of SVG layers that stretch to any size and take their colours from the style
//! sheet. Its labels are left to the template, so that text keeps its size in a narrow window.

use std::ops::{Range, RangeInclusive};

use plotters::coord::types::{RangedCoordf64, RangedCoordi64};
use plotters::prelude::*;
use serde::Serialize;

use super::curve::{Bucket, Curve};
use crate::format::{count, figure, percent, scientific, short};

/// The size of a layer's grid. It is finer than any screen, since `plotters` rounds to whole units.
const LAYER_SIZE: (u32, u32) = (4000, 2000);

/// A curve with more points than this is a plain line.
const DOT_LIMIT: usize = 40;

/// Values that differ by more than this factor get a logarithmic axis.
const LINEAR_LIMIT: f64 = 100.0;

/// Larger values are drawn as this, so that the axis's arithmetic stays finite.
const LARGEST: f64 = 1e100;

#[derive(Serialize)]
pub struct Chart {
    title: &'static str,
    #[serde(flatten)]
    axes: Axes,
    x_ticks: Vec<Tick>,
    y_ticks: Vec<Tick>,
    /// The layers' SVG. It holds no text from the run, so it needs no escaping.
    layers: String,
    legend: Vec<LegendEntry>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Fitted,
    FromZero,
    Share,
}

/// What a curve shows, by which the style sheet chooses its ink.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CurveKind {
    Training,
    Evaluation,
    Skipped,
}

/// A tick's position in percent, from the left or from the bottom, and its label.
type Tick = (f64, String);

/// A curve's entry in the legend, and what the pointer shows of it.
#[derive(Serialize)]
struct LegendEntry {
    name: String,
    ink: CurveKind,
    /// Each point's x and y in percent, its steps and its value. The page's script reads them by
    /// position.
    points: Vec<(f64, f64, String, String)>,
}

impl Chart {
    /// `None` if no curve has a finite value.
    pub fn new(
        title: &'static str,
        steps: RangeInclusive<u64>,
        scale: Scale,
        curves: &[(&str, CurveKind, &Curve)],
    ) -> Option<Self> {
        let buckets = curves.iter().flat_map(|(_, _, curve)| &curve.buckets);
        let axes = Axes::around(steps, buckets.filter(|x| x.mean().is_some()), scale)?;
        let x_ticks = axes.step_ticks();
        let y_ticks = axes.value_ticks(scale);
        let mut chart =
            Self { title, axes, x_ticks, y_ticks, layers: String::new(), legend: Vec::new() };
        let label = if scale == Scale::Share { percent } else { figure };
        curves.iter().for_each(|&(name, ink, curve)| chart.draw(name, ink, curve, label));
        Some(chart)
    }

    /// Adds a mark at the bottom wherever `skipped` is not zero.
    pub fn marking_skipped(mut self, skipped: &Curve) -> Self {
        let marked: Vec<_> = skipped.buckets.iter().filter(|bucket| bucket.most > 0.0).collect();
        let Range { start: bottom, end: top } = self.axes.y;
        let mark = |bucket: &&Bucket| {
            let heights = [bottom, bottom + (top - bottom) / 25.0];
            PathElement::new(heights.map(|y| (bucket.middle_step(), y)), BLACK)
        };
        self.layers += &self.axes.layer("line", CurveKind::Skipped, marked.iter().map(mark));
        if !marked.is_empty() {
            self.legend.push(LegendEntry {
                name: "skipped".into(),
                ink: CurveKind::Skipped,
                points: Vec::new(),
            });
        }
        self
    }

    /// Draws the curve's mean as a line, within a band from its least values to its greatest.
    fn draw(&mut self, name: &str, ink: CurveKind, curve: &Curve, label: fn(f64) -> String) {
        let axes = &self.axes;
        let at = |bucket: &Bucket, value| (bucket.middle_step(), axes.height(value));
        let middle = |bucket: &Bucket| Some(at(bucket, bucket.mean()?));
        let runs = curve.buckets.split(|bucket| bucket.mean().is_none());
        let runs: Vec<_> = runs.filter(|run| !run.is_empty()).collect();
        if runs.is_empty() {
            return;
        }

        let bands = runs.iter().filter(|run| run.iter().any(|x| x.least < x.most)).map(|run| {
            let lower = run.iter().rev().map(|x| at(x, x.least));
            Polygon::new(Vec::from_iter(run.iter().map(|x| at(x, x.most)).chain(lower)), BLACK)
        });
        let line = |run: &&[Bucket]| Vec::from_iter(run.iter().filter_map(middle));
        let lines = runs.iter().map(|run| PathElement::new(line(run), BLACK));
        // A line of no length with round ends stays round when the layer is stretched.
        let dotted = runs.iter().filter(|run| run.len() == 1 || curve.buckets.len() <= DOT_LIMIT);
        let dots = dotted.flat_map(line).map(|point| PathElement::new([point; 2], BLACK));
        self.layers += &axes.layer("band", ink, bands);
        self.layers += &axes.layer("line", ink, lines);
        self.layers += &axes.layer("dots", ink, dots);

        let point = |bucket: &Bucket| {
            let Bucket { first_step, last_step, least, most, .. } = *bucket;
            let steps = match first_step == last_step {
                true => format!("step {}", count(last_step)),
                false => format!("steps {} to {}", count(first_step), count(last_step)),
            };
            let value = match bucket.mean() {
                None => "not finite".into(),
                Some(mean) if label(least) == label(most) => label(mean),
                Some(mean) => format!("{} ({} to {})", label(mean), label(least), label(most)),
            };
            let (x, y) = middle(bucket).unwrap_or((bucket.middle_step(), axes.y.start));
            (place(&axes.x, x), place(&axes.y, y), steps, value)
        };
        let points = curve.buckets.iter().map(point).collect();
        self.legend.push(LegendEntry { name: name.into(), ink, points });
    }
}

/// The ranges of a chart's axes.
#[derive(Serialize)]
struct Axes {
    #[serde(skip)]
    x: Range<f64>,
    /// The range of heights, which are the values or their logarithms.
    #[serde(skip)]
    y: Range<f64>,
    is_logarithmic: bool,
}

impl Axes {
    fn around<'a>(
        steps: RangeInclusive<u64>,
        buckets: impl Iterator<Item = &'a Bucket>,
        scale: Scale,
    ) -> Option<Self> {
        let extremes = buckets.map(|bucket| (bucket.least, bucket.most));
        let (least, most) = extremes.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
        let is_logarithmic = scale == Scale::Fitted && least > 0.0 && most > least * LINEAR_LIMIT;
        // Beyond 2⁵⁰ there is no room between floats for a tick.
        let [first, last] = [steps.start(), steps.end()].map(|&step| step.min(1 << 50) as f64);
        let first = if first <= 1.0 && last > 20.0 { 0.0 } else { first };
        let mut axes = Self { x: first..last.max(first + 1.0), y: 0.0..1.0, is_logarithmic };

        let (low, high) = (axes.height(least), axes.height(most));
        let low = if scale == Scale::FromZero { low.min(0.0) } else { low };
        let margin = ((high - low) * 0.06).max(high.abs() * 0.002).max(1e-12);
        let bottom =
            if low >= 0.0 && !is_logarithmic { (low - margin).max(0.0) } else { low - margin };
        axes.y = bottom..high + margin;
        Some(axes)
    }

    fn height(&self, value: f64) -> f64 {
        if self.is_logarithmic { value.log10() } else { value.clamp(-LARGEST, LARGEST) }
    }

    fn step_ticks(&self) -> Vec<Tick> {
        whole_ticks(&self.x).map(|step| (place(&self.x, step), short(step))).collect()
    }

    fn value_ticks(&self, scale: Scale) -> Vec<Tick> {
        if self.is_logarithmic {
            let tick = |power| (place(&self.y, power), short(10f64.powf(power)));
            let mut powers = Vec::from_iter(whole_ticks(&self.y));
            if self.y.end - self.y.start < 3.0 {
                // Two or three labels are too few to read a value by.
                let decades = self.y.start.floor() as i32..=self.y.end.floor() as i32;
                let threes = decades.map(|power| f64::from(power) + 3f64.log10());
                powers.extend(threes.filter(|power| self.y.contains(power)));
            }
            return powers.into_iter().map(tick).collect();
        }
        let label = match scale {
            Scale::Share => percent,
            // So that one axis does not have both 0.001 and 8e-4.
            _ if self.y.start.abs().max(self.y.end.abs()) < 5e-3 => scientific,
            _ => short,
        };
        ticks(self.y.clone(), label)
    }

    fn layer<E>(&self, kind: &str, ink: CurveKind, elements: impl Iterator<Item = E>) -> String
    where
        E: for<'a> plotters::element::Drawable<SVGBackend<'a>>,
        for<'a> &'a E: plotters::element::PointCollection<'a, (f64, f64)>,
    {
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, LAYER_SIZE).into_drawing_area();
            let plot = ChartBuilder::on(&area).build_cartesian_2d(self.x.clone(), self.y.clone());
            let drawn =
                plot.and_then(|mut plot| plot.draw_series::<_, E, _, _>(elements).map(drop));
            drawn.expect("a string takes any drawing");
        }
        let ink = serde_json::to_string(&ink).expect("an ink has a name");
        let opening = format!(r#"<svg class="{kind}" data-ink={ink} preserveAspectRatio="none""#);
        svg.replacen("<svg", &opening, 1)
    }
}

/// Ticks at round values within a range that is not empty.
pub fn ticks(range: Range<f64>, label: fn(f64) -> String) -> Vec<Tick> {
    // `plotters` compares with an absolute epsilon, so it is given a range of about 1.
    let unit = 10f64.powf((range.end - range.start).log10().floor());
    let values = RangedCoordf64::from(range.start / unit..range.end / unit).key_points(6);
    let tick = |value: f64| (place(&range, value * unit), label(value * unit));
    values.into_iter().map(tick).collect()
}

fn whole_ticks(range: &Range<f64>) -> impl Iterator<Item = f64> {
    let whole = range.start.ceil() as i64..range.end.floor() as i64;
    let last = whole.end;
    let values = RangedCoordi64::from(whole).key_points(6);
    // `plotters` rounds a negative end up.
    values.into_iter().filter(move |&value| value <= last).map(|value| value as f64)
}

/// The position of `value` in percent of the range, to two decimals.
fn place(range: &Range<f64>, value: f64) -> f64 {
    ((value - range.start) / (range.end - range.start) * 1e4).round() / 100.0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chart(values: &[f64]) -> Option<Chart> {
        let mut curve = Curve::default();
        (1..).zip(values).for_each(|(step, &value)| curve.push(step, Some(value)));
        Chart::new("", 1..=values.len() as u64, Scale::Fitted, &[("", CurveKind::Training, &curve)])
    }

    #[test]
    fn any_two_values_get_an_axis_that_holds_them() {
        let values = [0.0, 5e-324, 1e-20, 1.0, 1.0 + 1e-15, -1.0, 3e38, f64::MAX, f64::MIN];
        for pair in values.iter().flat_map(|&a| values.map(|b| [a, b])) {
            let Chart { y_ticks, legend, .. } = chart(&pair).unwrap();
            assert!((1..=7).contains(&y_ticks.len()), "{pair:?}");
            let heights = legend[0].points.iter().map(|x| x.1).chain(y_ticks.iter().map(|x| x.0));
            heights.for_each(|height| assert!((0.0..=100.0).contains(&height), "{pair:?}"));
        }
    }

    #[test]
    fn a_short_logarithmic_axis_has_labels_between_the_powers() {
        let mut ticks = chart(&[2.5, 0.02]).unwrap().y_ticks;
        ticks.sort_by(|a, b| a.0.total_cmp(&b.0));
        assert_eq!(Vec::from_iter(ticks.iter().map(|x| &x.1)), ["0.03", "0.1", "0.3", "1", "3"]);
    }

    #[test]
    fn a_value_that_is_not_finite_breaks_the_line() {
        let broken = chart(&[3.0, 2.0, f64::NAN, 1.0, 0.5]).unwrap();
        let lines = broken.layers.split("<svg").find(|layer| layer.contains("\"line\"")).unwrap();
        assert_eq!(lines.matches("<polyline").count(), 2);
        assert!(chart(&[f64::NAN]).is_none());
    }
}
