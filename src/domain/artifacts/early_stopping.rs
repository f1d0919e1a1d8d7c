//! Decides which trials of a search are stopped early, by asynchronous successive halving (ASHA).
//!
//! Most trials of a search are visibly worse than the best trial long before they end. So trials are compared at a few
//! steps, called rungs, and only the best go on. A trial never waits for the others: it is compared with the trials
//! that reached the same rung before it.
//!
//! For example, with `min_step: 100` and `reduction_factor: 4` the rungs are the steps 100, 400, 1600 and so on. The
//! eighth trial to reach step 100 goes on only if it is among the best 2 of those 8. Each of the first seven goes on
//! only if no trial before it was better.

use crate::{domain::quoted, proto::Task};

const DEFAULT_REDUCTION_FACTOR: i32 = 4;

/// The checked settings by which a trial is compared with the other trials of its search.
#[derive(Debug, Clone)]
pub struct EarlyStoppingRule {
    pub metric: String,
    /// Whether the highest value of the metric is the best.
    pub maximize: bool,
    min_step: i64,
    reduction_factor: i64,
}

/// How one trial compared with the trials that reached a rung before it.
#[derive(Debug, Clone, Copy)]
pub struct RungResult {
    /// The rung's step.
    pub step: i64,
    /// The value of the metric at the first step that the trial reported at or after the rung.
    pub value: f64,
    /// How many trials had a better value.
    pub better_trials: i64,
    /// How many trials had reached the rung, including this trial.
    pub compared_trials: i64,
}

impl EarlyStoppingRule {
    /// Returns the rule of the task's search, or `None` if the task is not a trial of a search with early stopping.
    pub fn for_trial(task: &Task) -> Option<Self> {
        let search = task.spec.as_ref()?.search.as_ref()?;
        let settings = search.early_stopping?;
        Some(Self {
            metric: search.metric().to_owned(),
            maximize: search.maximize(),
            min_step: settings.min_step(),
            reduction_factor: settings.reduction_factor.unwrap_or(DEFAULT_REDUCTION_FACTOR).into(),
        })
    }

    /// Returns the step of the rung after `previous`, or of the first rung. Returns `None` if no step is that large.
    pub fn next_rung(&self, previous: Option<&RungResult>) -> Option<i64> {
        previous.map_or(Some(self.min_step), |previous| previous.step.checked_mul(self.reduction_factor))
    }

    /// Whether a trial with this result goes on. A trial whose value is NaN never does.
    pub fn passes(&self, result: &RungResult) -> bool {
        !result.value.is_nan() && result.better_trials < (result.compared_trials / self.reduction_factor).max(1)
    }

    /// Tells a trial's owner why the trial did not pass a rung.
    pub fn explain_stop(&self, result: &RungResult) -> String {
        let RungResult { step, value, better_trials, compared_trials } = result;
        let metric = quoted(&self.metric);
        if value.is_nan() {
            return format!("Stopped early: {metric} was NaN at step {step}.");
        }
        let place = better_trials + 1;
        format!("Stopped early: {metric} was {value} at step {step}, which is place {place} of {compared_trials}.")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use fastrand::Rng;

    use super::*;

    const LAST_STEP: i64 = 6400;

    fn rule() -> EarlyStoppingRule {
        EarlyStoppingRule { metric: "loss".into(), maximize: false, min_step: 100, reduction_factor: 4 }
    }

    #[test]
    fn the_best_quarter_goes_on_and_at_least_the_best_trial() {
        for (value, better_trials, compared_trials, passes) in [
            (1.0, 0, 1, true),
            (1.0, 0, 7, true),
            (1.0, 1, 7, false),
            (1.0, 1, 8, true),
            (1.0, 2, 8, false),
            (f64::NAN, 0, 1, false),
        ] {
            let result = RungResult { step: 100, value, better_trials, compared_trials };
            assert_eq!(rule().passes(&result), passes, "{result:?}");
        }
    }

    /// A synthetic learning curve, whose loss falls from 2 towards `floor` by a power law.
    struct LearningCurve {
        floor: f64,
        /// How many steps the curve takes to get going. A slow curve may still end lowest, so curves cross.
        time_scale: f64,
    }

    impl LearningCurve {
        fn draw(rng: &mut Rng) -> Self {
            Self { floor: 0.1 + 0.9 * rng.f64(), time_scale: 10.0 * 4f64.powf(rng.f64()) }
        }

        fn loss_at(&self, step: i64) -> f64 {
            self.floor + (2.0 - self.floor) * (1.0 + step as f64 / self.time_scale).powf(-0.7)
        }
    }

    /// Runs the curves one after another under `rule`, with noise on each report. Returns each curve's last step.
    fn simulate_search(curves: &[LearningCurve], rng: &mut Rng) -> Vec<i64> {
        let mut values_by_rung = HashMap::<i64, Vec<f64>>::new();
        let run_trial = |curve: &LearningCurve| {
            let mut previous = None;
            while let Some(step) = rule().next_rung(previous.as_ref()).filter(|step| *step < LAST_STEP) {
                let value = curve.loss_at(step) + 0.04 * (rng.f64() - 0.5);
                let values = values_by_rung.entry(step).or_default();
                values.push(value);
                let better_trials = values.iter().filter(|other| **other < value).count() as i64;
                let result = RungResult { step, value, better_trials, compared_trials: values.len() as i64 };
                if !rule().passes(&result) {
                    return step;
                }
                previous = Some(result);
            }
            LAST_STEP
        };
        curves.iter().map(run_trial).collect()
    }

    /// docs/researchers/search.md gives the figures that this test prints.
    #[test]
    fn on_synthetic_curves_a_search_takes_under_a_quarter_of_the_time_and_usually_keeps_the_best_trial() {
        const SEARCHES: u32 = 1000;
        const TRIALS: i64 = 40;
        let mut rng = Rng::with_seed(1);
        let mut time_share = 0.0;
        let mut survival_share = 0.0;
        let mut extra_loss = 0.0;
        for _ in 0..SEARCHES {
            let curves = Vec::from_iter((0..TRIALS).map(|_| LearningCurve::draw(&mut rng)));
            let last_steps = simulate_search(&curves, &mut rng);

            let final_losses = || curves.iter().map(|curve| curve.loss_at(LAST_STEP));
            let best = final_losses().fold(f64::INFINITY, f64::min);
            let finished = final_losses().zip(&last_steps).filter(|(_, last_step)| **last_step == LAST_STEP);
            let best_finished = finished.map(|(loss, _)| loss).fold(f64::INFINITY, f64::min);
            time_share += last_steps.iter().sum::<i64>() as f64 / (TRIALS * LAST_STEP) as f64 / f64::from(SEARCHES);
            survival_share += f64::from(best_finished == best) / f64::from(SEARCHES);
            extra_loss += (best_finished - best) / f64::from(SEARCHES);
        }

        println!("share of the time: {time_share:.3}; best survives: {survival_share:.3}; extra loss: {extra_loss:.4}");
        assert!(time_share < 0.25 && survival_share > 0.5);
    }
}
