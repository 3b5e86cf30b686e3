//! A figure over any number of steps, in bounded memory.

use serde::Serialize;

/// The most buckets in a curve: about one for every two pixels of the widest chart.
const BUCKET_LIMIT: usize = 512;

/// The fewest values that show a trend. Fewer say too little about their own noise.
const SMALLEST_SAMPLE: usize = 5;

/// A figure's values by step. Neighbouring values share a bucket, which keeps their mean and their
/// extremes.
#[derive(Default)]
pub struct Curve {
    pub buckets: Vec<Bucket>,
    /// Each bucket but the last holds 2 to this power of steps.
    halvings: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bucket {
    pub first_step: u64,
    pub last_step: u64,
    /// The least of the finite values, or NaN if there are none.
    pub least: f64,
    /// The greatest of the finite values, or NaN if there are none.
    pub most: f64,
    count: u64,
    sum: f64,
    weight: f64,
}

/// How the mean of a curve's last quarter compares with that of the quarter before.
#[derive(Debug, PartialEq, Serialize)]
pub struct Trend {
    /// The change as a share of the earlier mean, or 0 if it is within twice its standard error.
    change: f64,
    since_step: u64,
}

impl Curve {
    pub fn push(&mut self, step: u64, value: Option<f64>) {
        self.push_weighted(step, value, 1.0);
    }

    pub fn push_weighted(&mut self, step: u64, value: Option<f64>, weight: f64) {
        let value = value.filter(|value| value.is_finite());
        let (sum, weight) = value.map_or((0.0, 0.0), |value| (value * weight, weight));
        let least = value.unwrap_or(f64::NAN);
        let one =
            Bucket { first_step: step, last_step: step, least, most: least, count: 1, sum, weight };
        match self.buckets.last_mut() {
            Some(last) if last.count < 1 << self.halvings => *last = last.join(one),
            _ => self.buckets.push(one),
        }
        if self.buckets.len() > BUCKET_LIMIT {
            let pairs = self.buckets.chunks(2);
            self.buckets = pairs.filter_map(|x| x.iter().copied().reduce(Bucket::join)).collect();
            self.halvings += 1;
        }
    }

    pub fn trend(&self) -> Option<Trend> {
        let quarter = Some(self.buckets.len() / 4).filter(|&count| count >= SMALLEST_SAMPLE)?;
        let mut quarters = self.buckets.rchunks(quarter);
        let (late, early) = (quarters.next()?, quarters.next()?);
        let (after, late_variance) = mean(late)?;
        let (before, early_variance) = mean(early)?;
        let is_clear = (after - before).abs() > 2.0 * (late_variance + early_variance).sqrt();
        let change = if is_clear { (after - before) / before.abs() } else { 0.0 };
        Some(Trend { change, since_step: early[0].first_step })
    }
}

/// The mean of the buckets' means, and its variance.
fn mean(buckets: &[Bucket]) -> Option<(f64, f64)> {
    let values: Vec<_> = buckets.iter().filter_map(Bucket::mean).collect();
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    (count > 1.0).then(|| (mean, squares / (count - 1.0) / count))
}

impl Bucket {
    pub fn mean(&self) -> Option<f64> {
        Some(self.sum / self.weight).filter(|mean| mean.is_finite())
    }

    pub fn middle_step(&self) -> f64 {
        (self.first_step as f64).midpoint(self.last_step as f64)
    }

    fn join(self, next: Self) -> Self {
        Self {
            first_step: self.first_step,
            last_step: next.last_step,
            least: self.least.min(next.least),
            most: self.most.max(next.most),
            count: self.count + next.count,
            sum: self.sum + next.sum,
            weight: self.weight + next.weight,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn curve(steps: u64, value: impl Fn(u64) -> Option<f64>) -> Curve {
        let mut curve = Curve::default();
        (1..=steps).for_each(|step| curve.push(step, value(step)));
        curve
    }

    #[test]
    fn one_spike_in_a_million_steps_survives() {
        let Curve { buckets, .. } = curve(1_000_000, |step| match step {
            123_457 => Some(90.0),
            123_458 => None,
            123_459 => Some(-3.0),
            _ => Some(1.0),
        });
        assert!(buckets.len() <= BUCKET_LIMIT && buckets.last().unwrap().last_step == 1_000_000);
        assert!(buckets.windows(2).all(|pair| pair[0].last_step + 1 == pair[1].first_step));
        let spiked = buckets.iter().find(|bucket| bucket.mean() != Some(1.0)).unwrap();
        assert!((spiked.first_step..=spiked.last_step).contains(&123_457));
        assert_eq!((spiked.least, spiked.most), (-3.0, 90.0));
    }

    #[test]
    fn noise_is_no_trend() {
        let trend = |value: fn(u64) -> f64| curve(100, |step| Some(value(step))).trend().unwrap();
        assert_eq!(trend(|step| (step % 2 + 1) as f64).change, 0.0);
        let halved = trend(|step| if step > 75 { 1.0 } else { 2.0 });
        assert_eq!(halved, Trend { change: -0.5, since_step: 51 });
        assert_eq!(curve(19, |_| Some(1.0)).trend(), None);
    }
}
