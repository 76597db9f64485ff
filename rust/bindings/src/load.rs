//! One caller's load: how it is answered or given up. `future.rs` is its face to asyncio.

pub mod sharing;

use std::mem::take;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard};

use carpool_core::list::Index;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::few::Few;
use crate::lane::{Lane, Waiter};
use crate::lock::Lock;
use crate::outcome::Outcome;
use crate::wake::Woken;

/// The future that `load()` and `load_many()` return.
#[pyclass(frozen, weakref, generic, immutable_type, module = "carpool._native")]
pub struct Load {
    /// `None` in threaded code, where callbacks run on the thread that settles the load.
    pub event_loop: Option<Py<PyAny>>,
    pub blocking: AtomicBool,
    pub state: Mutex<State>,
}

pub struct Callback {
    pub function: Py<PyAny>,
    pub context: Option<Py<PyAny>>,
}

#[derive(Default)]
pub struct State {
    pub outcome: Option<Outcome>,
    pub callbacks: Few<Callback>,
    /// Whether the outcome is an error that should be logged if nobody looks at it.
    pub unseen: bool,
    source: Option<Source>,
    /// The answers that the lane still counts as pending for this load.
    owed: usize,
    ticket: Option<Index>,
    /// The loads that this one's outcome answers, and how many of them have not given up.
    followers: Few<Waiter>,
    following: u32,
    many: Option<Box<Many>>,
    ties: Option<Box<Ties>>,
}

enum Source {
    Lane(Py<Lane>),
    Leader(Py<Load>),
    Leaders(Py<PyTuple>),
}

struct Many {
    results: Vec<Option<Py<PyAny>>>,
    tickets: Vec<Index>,
    return_exceptions: bool,
}

impl Many {
    fn new(count: usize, return_exceptions: bool) -> Option<Box<Self>> {
        let results = std::iter::repeat_with(|| None).take(count).collect();
        Some(Box::new(Self { results, tickets: Vec::new(), return_exceptions }))
    }
}

/// Dictionaries that have this load as a key until it ends, each with the object that owns it.
#[derive(Default)]
struct Ties(Few<(Py<PyDict>, Py<PyAny>)>);

impl Ties {
    fn undo(&self, load: &Bound<'_, Load>) -> PyResult<()> {
        let py = load.py();
        self.0.try_for_each(|(entries, _)| {
            entries.bind(py).call_method1(intern!(py, "pop"), (load, py.None())).map(drop)
        })
    }
}

impl Load {
    #[inline]
    fn create(
        py: Python<'_>,
        event_loop: Option<Py<PyAny>>,
        state: State,
    ) -> PyResult<Bound<'_, Self>> {
        Bound::new(
            py,
            Self { event_loop, blocking: AtomicBool::new(false), state: Mutex::new(state) },
        )
    }

    #[inline]
    fn on<'py>(lane: &Bound<'py, Lane>, state: State) -> PyResult<Bound<'py, Self>> {
        let event_loop = lane.get().event_loop.as_ref().map(|each| each.clone_ref(lane.py()));
        Self::create(lane.py(), event_loop, state)
    }

    #[inline]
    pub fn one<'py>(lane: &Bound<'py, Lane>) -> PyResult<Bound<'py, Self>> {
        let source = Some(Source::Lane(lane.clone().unbind()));
        Self::on(lane, State { source, owed: 1, ..State::default() })
    }

    pub fn many<'py>(
        lane: &Bound<'py, Lane>,
        count: usize,
        return_exceptions: bool,
    ) -> PyResult<Bound<'py, Self>> {
        let source = Some(Source::Lane(lane.clone().unbind()));
        let many = Many::new(count, return_exceptions);
        Self::on(lane, State { source, owed: count, many, ..State::default() })
    }

    /// A load that never queued.
    pub fn ended<'py>(
        lane: &Bound<'py, Lane>,
        outcome: Outcome,
        log: bool,
    ) -> PyResult<Bound<'py, Self>> {
        Self::on(lane, State { outcome: Some(outcome), unseen: log, ..State::default() })
    }

    /// Notes where the load waits. Returns false if it gave up meanwhile, and so must be withdrawn.
    #[inline]
    pub fn keep_tickets(&self, tickets: &[Index]) -> bool {
        let mut state = self.state.locked();
        match &mut state.many {
            Some(many) => many.tickets.extend(tickets),
            None => state.ticket = tickets.first().copied(),
        }
        state.outcome.is_none() || state.owed > 0
    }

    pub fn tickets(&self) -> Vec<Index> {
        let state = self.state.locked();
        state
            .many
            .as_ref()
            .map_or_else(|| Vec::from_iter(state.ticket), |many| many.tickets.clone())
    }

    pub fn lane(&self, py: Python<'_>) -> Option<Py<Lane>> {
        match &self.state.locked().source {
            Some(Source::Lane(lane)) => Some(lane.clone_ref(py)),
            _ => None,
        }
    }

    /// Keeps `entries[load] = value`, and `owner` alive, for as long as the load is unanswered.
    pub fn tie(
        slf: &Bound<'_, Self>,
        owner: &Bound<'_, PyAny>,
        entries: Bound<'_, PyDict>,
        value: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        entries.set_item(slf, value)?;
        let tie = (entries.unbind(), owner.clone().unbind());
        let mut state = slf.get().state.locked();
        if state.outcome.is_none() {
            state.ties.get_or_insert_default().0.push(tie);
            return Ok(());
        }
        drop(state);
        let mut late = Ties::default();
        late.0.push(tie);
        late.undo(slf)
    }

    /// Takes the answer for the item at `position`. Returns false if the caller had given up.
    #[inline]
    pub fn answer(
        slf: &Bound<'_, Self>,
        position: usize,
        outcome: &Outcome,
        woken: &mut Woken,
    ) -> PyResult<bool> {
        let py = slf.py();
        let mut state = slf.get().state.locked();
        if state.owed == 0 {
            return Ok(false);
        }
        state.owed -= 1;
        if state.outcome.is_some() {
            // A `load_many` that has failed on another item.
            return Ok(true);
        }
        let complete = state.owed == 0;
        let (many, entry) = match (&mut state.many, outcome) {
            (Some(many), Outcome::Value(value)) => (many, value.clone_ref(py)),
            (Some(many), Outcome::Failed(failure)) if many.return_exceptions => {
                (many, failure.error().clone_ref(py).into_any())
            }
            _ => return Self::end(slf, state, outcome.clone_ref(py), woken).map(|()| true),
        };
        many.results[position] = Some(entry);
        if complete {
            let results = take(&mut many.results);
            drop(state);
            let list = PyList::new(py, results)?.into_any().unbind();
            Self::settle(slf, Outcome::Value(list), woken)?;
        }
        Ok(true)
    }

    /// Ends the load before its answer, freeing its slots. Returns false if it had already ended.
    pub fn give_up(slf: &Bound<'_, Self>, outcome: Outcome) -> PyResult<bool> {
        let mut woken = Woken::default();
        let ended = Self::leave(slf, outcome, &mut woken)?;
        woken.schedule(slf.py(), slf.get().event_loop.as_ref())?;
        Ok(ended)
    }

    pub fn leave(slf: &Bound<'_, Self>, outcome: Outcome, woken: &mut Woken) -> PyResult<bool> {
        let py = slf.py();
        let tickets = slf.get().tickets();
        let mut state = slf.get().state.locked();
        if state.outcome.is_some() {
            drop(state);
            return Ok(false);
        }
        let (source, owed) = (state.source.take(), take(&mut state.owed));
        Self::end(slf, state, outcome, woken)?;
        match source {
            Some(Source::Lane(lane)) => {
                lane.get().count_given_up(owed);
                lane.get().withdraw(slf, &tickets)?;
            }
            Some(Source::Leader(leader)) => Self::lose_follower(leader.bind(py))?,
            Some(Source::Leaders(leaders)) => {
                leaders.bind(py).iter().try_for_each(|each| Self::lose_follower(each.cast()?))?;
            }
            None => {}
        }
        Ok(true)
    }

    fn settle(slf: &Bound<'_, Self>, outcome: Outcome, woken: &mut Woken) -> PyResult<()> {
        let state = slf.get().state.locked();
        if state.outcome.is_some() {
            drop(state);
            return Ok(());
        }
        Self::end(slf, state, outcome, woken)
    }

    /// The one place where a pending load gets its outcome.
    #[inline]
    fn end(
        slf: &Bound<'_, Self>,
        mut state: MutexGuard<'_, State>,
        outcome: Outcome,
        woken: &mut Woken,
    ) -> PyResult<()> {
        let py = slf.py();
        let shared = (!state.followers.is_empty())
            .then(|| (take(&mut state.followers), outcome.clone_ref(py)));
        state.unseen = matches!(outcome, Outcome::Failed(_)) && shared.is_none();
        state.outcome = Some(outcome);
        if !state.callbacks.is_empty() {
            woken.push(slf.clone().unbind());
        }
        let (_source, _many, ties) = (state.source.take(), state.many.take(), state.ties.take());
        drop(state);
        if let Some((followers, outcome)) = shared {
            slf.get().answer_followers(py, &followers, &outcome, woken)?;
        }
        ties.map_or(Ok(()), |ties| ties.undo(slf))
    }
}

impl State {
    pub fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.outcome.iter().try_for_each(|outcome| outcome.traverse(visit))?;
        match &self.source {
            Some(Source::Lane(lane)) => visit.call(lane)?,
            Some(Source::Leader(leader)) => visit.call(leader)?,
            Some(Source::Leaders(leaders)) => visit.call(leaders)?,
            None => {}
        }
        self.callbacks.try_for_each(|each| {
            visit.call(&each.function).and_then(|()| visit.call(&each.context))
        })?;
        self.followers.try_for_each(|follower| visit.call(&follower.load))?;
        if let Some(many) = &self.many {
            many.results.iter().try_for_each(|result| visit.call(result))?;
        }
        let Some(ties) = &self.ties else { return Ok(()) };
        ties.0.try_for_each(|(entries, owner)| visit.call(entries).and_then(|()| visit.call(owner)))
    }
}
