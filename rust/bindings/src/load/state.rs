//! How a load is answered or given up. `future.rs` is its face to asyncio.
//!
//! A load waits for a queue, or *follows* other loads, its leaders. Users can chain followers to
//! any depth, so nothing here recurses along them.

use std::mem::take;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use carpool_core::list::Index;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use smallvec::SmallVec;

use crate::cpython::free_list::{FreeList, Recycled};
use crate::cpython::handling::is_handling;
use crate::cpython::lock::{Guard, Lock};
use crate::cpython::loop_ref::LoopRef;
use crate::load::outcome::Outcome;
use crate::load::stream::Inbox;
use crate::load::ties::Tie;

/// The future of one caller's result, as `load()` and `load_many()` return it.
///
/// It is not an instance of `asyncio.Future`, but it has the same methods, and asyncio, uvloop
/// and anyio accept it as one. Cancelling it gives the load up.
#[pyclass(frozen, weakref, generic, immutable_type, module = "carpool")]
pub struct Load {
    /// `None` in threaded code, where callbacks run on the thread that ends the load.
    pub event_loop: Option<LoopRef>,
    /// When it was made, in nanoseconds, if anything needs to know.
    pub since: Option<u64>,
    pub blocking: AtomicBool,
    /// Whether its caller made it, or awaited it, inside an `except` block.
    pub handling: AtomicBool,
    gave_up: AtomicBool,
    pub state: Lock<State>,
}

impl Recycled for Load {
    fn free_list() -> &'static FreeList {
        static LIST: FreeList = FreeList::new();
        &LIST
    }
}

/// A load, and which of its items this is.
pub struct Waiter {
    pub load: Py<Load>,
    position: u32,
    /// How often the item has been sent again for this load.
    pub retries: u32,
}

impl Waiter {
    /// A queue numbers its waiters in 32 bits too.
    #[inline(always)]
    pub fn new(load: &Bound<'_, Load>, position: usize) -> Self {
        Self { load: load.clone().unbind(), position: position as u32, retries: 0 }
    }

    #[inline(always)]
    pub fn position(&self) -> usize {
        self.position as usize
    }
}

pub struct Callback {
    pub function: Py<PyAny>,
    pub context: Option<Py<PyAny>>,
}

#[derive(Default)]
pub struct State {
    pub outcome: Option<Outcome>,
    pub callbacks: SmallVec<[Callback; 1]>,
    /// Whether the outcome is an error that nobody has read.
    pub unread: bool,
    pub source: Option<Source>,
    pub whereabouts: Whereabouts,
    pub followers: SmallVec<[Waiter; 1]>,
    /// How many of the followers have not given up.
    pub following: u32,
    pub ties: Vec<Tie>,
    /// The answers that its source has still to give.
    owed: usize,
    many: Option<Box<Many>>,
}

/// Where a queued load's items are.
#[derive(Default)]
pub struct Whereabouts {
    /// Their places in the queue, last item first. Those of items that have left are stale.
    pub tickets: SmallVec<[Index; 2]>,
    /// The serial numbers of the batches that they left in.
    pub carriers: SmallVec<[u32; 2]>,
}

/// Takes a load that gave up out of its queue: `(queue, load, answers owed, whereabouts)`.
pub type Withdraw = fn(&Bound<'_, PyAny>, &Bound<'_, Load>, usize, Whereabouts) -> PyResult<()>;

pub enum Source {
    Queue(Py<PyAny>, Withdraw),
    Leader(Py<Load>),
    Leaders(Py<PyTuple>),
}

/// Where the answers to a load of many items go.
enum Many {
    List { results: Vec<Option<Py<PyAny>>>, return_exceptions: bool },
    Stream { inbox: Py<Inbox>, first: usize },
}

/// What is left to do once loads have ended.
#[derive(Default)]
pub struct Ended {
    /// The loads that have callbacks to run.
    pub loads: Vec<Py<Load>>,
    unanswered: Vec<(SmallVec<[Waiter; 1]>, Outcome)>,
    answering: bool,
}

impl State {
    pub fn many(source: Source, count: usize, return_exceptions: bool) -> Self {
        let results = std::iter::repeat_with(|| None).take(count).collect();
        let many = Some(Box::new(Many::List { results, return_exceptions }));
        Self { source: Some(source), owed: count, many, ..Self::default() }
    }

    /// The items of a stream from its `first` on. Once they are all answered, it ends with `None`.
    pub fn streamed(source: Source, count: usize, inbox: Py<Inbox>, first: usize) -> Self {
        let many = Some(Box::new(Many::Stream { inbox, first }));
        Self { source: Some(source), owed: count, many, ..Self::default() }
    }

    pub fn is_put(&self) -> bool {
        self.ties.iter().any(Tie::is_put)
    }

    pub fn ended(outcome: Outcome) -> Self {
        let unread = matches!(outcome, Outcome::Failed(_));
        Self { outcome: Some(outcome), unread, ..Self::default() }
    }

    pub fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.outcome.iter().try_for_each(|outcome| outcome.traverse(visit))?;
        match &self.source {
            Some(Source::Queue(queue, _)) => visit.call(queue)?,
            Some(Source::Leader(leader)) => visit.call(leader)?,
            Some(Source::Leaders(leaders)) => visit.call(leaders)?,
            None => {}
        }
        for Callback { function, context } in &self.callbacks {
            visit.call(function).and(visit.call(context))?;
        }
        self.followers.iter().try_for_each(|follower| visit.call(&follower.load))?;
        match self.many.as_deref() {
            Some(Many::List { results, .. }) => {
                results.iter().try_for_each(|each| visit.call(each))?
            }
            Some(Many::Stream { inbox, .. }) => visit.call(inbox)?,
            None => {}
        }
        self.ties.iter().try_for_each(|tie| tie.traverse(visit))
    }
}

impl Load {
    #[inline(always)]
    pub fn create(
        py: Python<'_>,
        event_loop: Option<LoopRef>,
        since: Option<u64>,
        state: State,
    ) -> PyResult<Bound<'_, Self>> {
        let (blocking, gave_up) = Default::default();
        let handling = AtomicBool::new(is_handling(py));
        Bound::new(
            py,
            Self { event_loop, since, blocking, handling, gave_up, state: Lock::new(state) },
        )
    }

    /// A load that waits for one answer. Its state is large, so it is filled in where it will stay.
    #[inline(always)]
    pub fn single(
        py: Python<'_>,
        event_loop: Option<LoopRef>,
        since: Option<u64>,
        source: Option<Source>,
    ) -> PyResult<Bound<'_, Self>> {
        let load = Self::create(py, event_loop, since, State::default())?;
        let mut state = load.get().state.locked();
        (state.source, state.owed) = (source, 1);
        drop(state);
        Ok(load)
    }

    #[inline(always)]
    pub fn own_loop<'py>(&self, py: Python<'py>) -> Option<Borrowed<'_, 'py, PyAny>> {
        self.event_loop.as_ref().map(|each| each.get(py))
    }

    /// Whether it ended without waiting for its answers. This takes no lock.
    #[inline]
    pub fn gave_up(&self) -> bool {
        self.gave_up.load(Relaxed)
    }

    /// Keeps `tie` for as long as the load is unanswered.
    pub fn tie(slf: &Bound<'_, Self>, tie: Tie) -> PyResult<()> {
        let mut state = slf.get().state.locked();
        if state.outcome.is_none() {
            state.ties.push(tie);
            return Ok(());
        }
        drop(state);
        tie.undo(slf)
    }

    /// Takes the answer for the item at `position`. Returns false if the caller had given up.
    #[inline]
    pub fn answer(
        slf: &Bound<'_, Self>,
        position: usize,
        outcome: Outcome,
        ended: &mut Ended,
    ) -> PyResult<bool> {
        let py = slf.py();
        let mut state = slf.get().state.locked();
        let wanted = state.owed > 0;
        state.owed -= usize::from(wanted);
        // A `load_many` that has failed on one item still counts the others.
        if !wanted || state.outcome.is_some() {
            drop(state);
            return Ok(wanted);
        }
        let complete = state.owed == 0;
        let (results, entry, _failure) = match (state.many.as_deref_mut(), outcome) {
            (Some(Many::List { results, .. }), Outcome::Value(value)) => (results, value, None),
            (Some(Many::List { results, return_exceptions: true }), Outcome::Failed(failure)) => {
                (results, failure.error().clone_ref(py).into_any(), Some(failure))
            }
            (
                Some(Many::Stream { inbox, first }),
                outcome @ (Outcome::Value(_) | Outcome::Failed(_)),
            ) => {
                let (inbox, position) = (inbox.clone_ref(py), *first + position);
                drop(state);
                let received = inbox.get().receive(py, position, outcome);
                if complete {
                    Self::complete(slf, py.None(), ended)?;
                }
                return received.map(|()| true);
            }
            (_, outcome) => return Self::end(slf, state, outcome, ended).map(|()| true),
        };
        results[position] = Some(entry);
        let results = complete.then(|| take(results));
        drop(state);
        if let Some(results) = results {
            Self::complete(slf, PyList::new(py, results)?.into_any().unbind(), ended)?;
        }
        Ok(true)
    }

    fn complete(slf: &Bound<'_, Self>, result: Py<PyAny>, ended: &mut Ended) -> PyResult<()> {
        let state = slf.get().state.locked();
        if state.outcome.is_some() {
            drop(state);
            return Ok(());
        }
        Self::end(slf, state, Outcome::Value(result), ended)
    }

    /// Ends the load before its answer, and with it each leader that nobody else follows.
    /// Returns false if it had ended already.
    pub fn leave(slf: &Bound<'_, Self>, outcome: Outcome, ended: &mut Ended) -> PyResult<bool> {
        let mut unwanted = Vec::new();
        let mut left = Self::quit(slf, outcome, ended, &mut unwanted);
        while let Some(leader) = unwanted.pop() {
            left = Self::quit(&leader, Outcome::Cancelled(None), ended, &mut unwanted).and(left);
        }
        left
    }

    fn quit<'py>(
        slf: &Bound<'py, Self>,
        outcome: Outcome,
        ended: &mut Ended,
        unwanted: &mut Vec<Bound<'py, Self>>,
    ) -> PyResult<bool> {
        let py = slf.py();
        let mut state = slf.get().state.locked();
        if state.outcome.is_some() {
            drop(state);
            return Ok(false);
        }
        slf.get().gave_up.store(true, Relaxed);
        let (source, owed) = (state.source.take(), take(&mut state.owed));
        let whereabouts = take(&mut state.whereabouts);
        let result = Self::end(slf, state, outcome, ended);
        match source {
            Some(Source::Queue(queue, withdraw)) => {
                withdraw(queue.bind(py), slf, owed, whereabouts)?;
            }
            Some(Source::Leader(leader)) => {
                unwanted.extend(Self::lose_follower(leader.into_bound(py)));
            }
            Some(Source::Leaders(leaders)) => {
                let leaders = leaders.bind(py).iter().filter_map(|each| each.cast_into().ok());
                unwanted.extend(leaders.filter_map(Self::lose_follower));
            }
            None => {}
        }
        result.map(|()| true)
    }

    /// Returns the leader if that was its last follower.
    fn lose_follower(leader: Bound<'_, Self>) -> Option<Bound<'_, Self>> {
        let mut state = leader.get().state.locked();
        state.following = state.following.saturating_sub(1);
        let following = state.following as usize;
        // Sweeping only when half have gone keeps the cost of leaving constant.
        let mut gone = SmallVec::new();
        if state.followers.len() >= 2 * following {
            let all = take(&mut state.followers).into_iter();
            (gone, state.followers) = all.partition(|each| each.load.get().gave_up());
        }
        drop(state);
        drop(gone);
        (following == 0).then_some(leader)
    }

    /// The one place where a pending load gets its outcome.
    #[inline(always)]
    fn end(
        slf: &Bound<'_, Self>,
        mut state: Guard<'_, State>,
        outcome: Outcome,
        ended: &mut Ended,
    ) -> PyResult<()> {
        let py = slf.py();
        let leads = !state.followers.is_empty();
        if leads {
            ended.unanswered.push((take(&mut state.followers), outcome.clone_ref(py)));
        }
        let lost = match &outcome {
            Outcome::Failed(failure) if state.is_put() => {
                Some(failure.error().clone_ref(py).into_any())
            }
            Outcome::Cancelled(_) if state.is_put() => Some(py.None()),
            _ => None,
        };
        state.unread = matches!(outcome, Outcome::Failed(_)) && !leads && lost.is_none();
        state.outcome = Some(outcome);
        if !state.callbacks.is_empty() {
            ended.loads.push(slf.clone().unbind());
        }
        let (_source, _many, ties) =
            (state.source.take(), state.many.take(), take(&mut state.ties));
        drop(state);
        let mut result = Ok(());
        for tie in ties {
            if let (Tie::Put(item, lose), Some(error)) = (&tie, &lost) {
                result = lose.call1(py, (item, error)).map(drop).and(result);
            }
            result = tie.undo(slf).and(result);
        }
        if leads && !ended.answering { ended.answer_followers(py).and(result) } else { result }
    }
}

impl Ended {
    fn answer_followers(&mut self, py: Python<'_>) -> PyResult<()> {
        let mut result = Ok(());
        self.answering = true;
        while let Some((followers, outcome)) = self.unanswered.pop() {
            for each in &followers {
                let answered =
                    Load::answer(each.load.bind(py), each.position(), outcome.clone_ref(py), self);
                result = answered.and(result);
            }
        }
        self.answering = false;
        result
    }
}
