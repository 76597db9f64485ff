//! One caller's load: how it is answered or given up. `future.rs` is its face to asyncio.

use std::mem::take;
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, MutexGuard};

use carpool_core::list::Index;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::few::Few;
use crate::lane::Lane;
use crate::lock::Lock;
use crate::outcome::Outcome;
use crate::running::running_loop;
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
    /// Loads that end as this one does, and how many of them have not given up.
    followers: Few<Py<Load>>,
    following: u32,
    many: Option<Box<Many>>,
    ties: Option<Box<Ties>>,
}

enum Source {
    Lane(Py<Lane>),
    Leader(Py<Load>),
}

struct Many {
    results: Vec<Option<Py<PyAny>>>,
    tickets: Vec<Index>,
    return_exceptions: bool,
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
        let results = std::iter::repeat_with(|| None).take(count).collect();
        let many = Some(Box::new(Many { results, tickets: Vec::new(), return_exceptions }));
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

    /// A load that ends as `leader` does. The last follower to give up cancels the leader.
    pub fn follow<'py>(leader: &Bound<'py, Self>) -> PyResult<Bound<'py, Self>> {
        let py = leader.py();
        // A cached leader may be from an earlier loop.
        let event_loop = match running_loop(py)? {
            none if none.is_none() => leader.get().event_loop.as_ref().map(|own| own.clone_ref(py)),
            running => Some(running.unbind()),
        };
        let source = Some(Source::Leader(leader.clone().unbind()));
        let follower = Self::create(py, event_loop, State { source, ..State::default() })?;
        let mut state = leader.get().state.locked();
        if let Some(outcome) = &state.outcome {
            let outcome = outcome.clone_ref(py);
            drop(state);
            Self::settle(&follower, outcome, &mut Woken::default())?;
        } else {
            state.followers.push(follower.clone().unbind());
            state.following += 1;
        }
        Ok(follower)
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
            Some(Source::Leader(leader)) => {
                let mut state = leader.get().state.locked();
                state.following = state.following.saturating_sub(1);
                if state.following == 0 {
                    drop(state);
                    Self::give_up(leader.bind(py), Outcome::Cancelled(None))?;
                }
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
            for follower in followers.iter() {
                let loops = [slf.get(), follower.get()]
                    .map(|load| load.event_loop.as_ref().map(Py::as_ptr));
                if loops[0] == loops[1] {
                    Self::settle(follower.bind(py), outcome.clone_ref(py), woken)?;
                } else {
                    // It must be woken on its own loop.
                    Self::give_up(follower.bind(py), outcome.clone_ref(py))?;
                }
            }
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
            None => {}
        }
        self.callbacks.try_for_each(|each| {
            visit.call(&each.function).and_then(|()| visit.call(&each.context))
        })?;
        self.followers.try_for_each(|follower| visit.call(follower))?;
        if let Some(many) = &self.many {
            many.results.iter().try_for_each(|result| visit.call(result))?;
        }
        let Some(ties) = &self.ties else { return Ok(()) };
        ties.0.try_for_each(|(entries, owner)| visit.call(entries).and_then(|()| visit.call(owner)))
    }
}
