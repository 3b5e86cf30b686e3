//! A program as a stage runs it: runs of tasks for its device, with the collectives between them.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use crate::compile::{CollectiveWork, Phase, Place, Program, Task, Work};
use crate::device::Result;
use crate::plan::BucketUse;

/// `P` is a program in one of its states: compiled, loaded or bound.
pub enum Section<P> {
    Tasks(P),
    /// Collectives of one kind, which start together.
    Start(Vec<CollectiveSection<P>>),
    /// Waits for those of the section that has this index.
    Finish(usize),
    Bucket(BucketUse),
}

pub struct CollectiveSection<P> {
    pub work: CollectiveWork,
    pub input: Place,
    pub result: Place,
    /// One for each of [`CollectiveWork::contributions`], unless NCCL performs it.
    pub contributions: Vec<P>,
}

/// What performs a stage's collectives.
#[derive(Clone, Copy, PartialEq)]
pub enum Performer {
    Nccl,
    /// The stage's own kernels, a block at a time.
    Kernels,
}

/// A program that has no collective and none of `uses` is one section, even if it is empty.
pub fn sections<'a>(
    program: &'a Program,
    uses: &[(usize, BucketUse)],
    performer: Performer,
) -> Vec<Section<Cow<'a, Program>>> {
    if uses.is_empty() && !program.tasks.iter().any(|x| matches!(x.work, Work::Collective(_))) {
        return vec![Section::Tasks(Cow::Borrowed(program))];
    }
    let (mut all, mut uses) = (Vec::<Section<Cow<Program>>>::new(), uses.iter().peekable());
    // The section that starts each collective, by its result.
    let mut starts = FxHashMap::default();
    for index in 0..=program.tasks.len() {
        while let Some(&(_, usage)) = uses.next_if(|(at, _)| *at == index) {
            all.push(Section::Bucket(usage));
        }
        let Some(task) = program.tasks.get(index) else { break };
        let Work::Collective(work) = task.work else {
            match all.last_mut() {
                Some(Section::Tasks(own)) => own.to_mut().tasks.push(task.clone()),
                _ => all.push(Section::Tasks(Cow::Owned(Program { tasks: vec![task.clone()] }))),
            }
            continue;
        };
        if work.phase != Some(Phase::Finish) {
            let own = collective(task, work, performer);
            match all.last_mut() {
                Some(Section::Start(others)) if others[0].work.settings == work.settings => {
                    others.push(own);
                }
                _ => all.push(Section::Start(vec![own])),
            }
            starts.insert(task.arguments[1], all.len() - 1);
        }
        if work.phase != Some(Phase::Start) {
            all.push(Section::Finish(starts[&task.arguments[1]]));
        }
    }
    all
}

fn collective<'a>(
    task: &Task,
    work: CollectiveWork,
    performer: Performer,
) -> CollectiveSection<Cow<'a, Program>> {
    let [input, result] = [0, 1].map(|index| task.arguments[index]);
    let program = |kernel| {
        let (work, arguments) = (Work::Kernel(kernel), vec![input, result, result]);
        Cow::Owned(Program { tasks: vec![Task { work, arguments, ..task.clone() }] })
    };
    let contributions = match performer {
        Performer::Nccl => Vec::new(),
        Performer::Kernels => work.contributions().map(program).collect(),
    };
    CollectiveSection { work, input, result, contributions }
}

impl<P> Section<P> {
    pub fn programs(&self) -> Vec<&P> {
        match self {
            Self::Tasks(program) => vec![program],
            Self::Start(collectives) => collectives.iter().flat_map(|x| &x.contributions).collect(),
            Self::Finish(_) | Self::Bucket(_) => Vec::new(),
        }
    }

    /// The section with each of its [`Self::programs`], in order, taken to another state.
    pub fn try_map<Q>(&self, mut next: impl FnMut(&P) -> Result<Q>) -> Result<Section<Q>> {
        Ok(match *self {
            Self::Tasks(ref program) => Section::Tasks(next(program)?),
            Self::Start(ref collectives) => {
                let map = |&CollectiveSection { work, input, result, ref contributions }: &_| {
                    let contributions =
                        contributions.iter().map(&mut next).collect::<Result<_>>()?;
                    Ok(CollectiveSection { work, input, result, contributions })
                };
                Section::Start(collectives.iter().map(map).collect::<Result<_>>()?)
            }
            Self::Finish(start) => Section::Finish(start),
            Self::Bucket(usage) => Section::Bucket(usage),
        })
    }
}
