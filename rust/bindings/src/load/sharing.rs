//! What a caching loader needs: futures of its callers' own over the loads that it keeps.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{Load, Many, Source, State};
use crate::caller::Caller;
use crate::few::Few;
use crate::lane::Waiter;
use crate::lock::Lock;
use crate::outcome::Outcome;
use crate::running::running_loop;
use crate::wake::Woken;

/// This caller's own future of a shared load. None if `cached` is not a load, is cancelled, or
/// waits on another loop, which may never run again.
#[pyfunction]
#[pyo3(signature = (cached, /))]
pub fn follow<'py>(cached: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, Load>>> {
    let Some(leader) = cached.cast_exact::<Load>().ok().filter(|load| !load.get().cancelled())
    else {
        return Ok(None);
    };
    let Some(load) = Load::follow(leader)? else { return Ok(None) };
    if !load.is(leader) {
        let caller = Caller::here(leader.py(), None)?;
        caller.announce(&load, leader)?;
        caller.wait(&load, leader)?;
        caller.join(leader)?;
    }
    Ok(Some(load))
}

/// One future of the futures' results; None unless they are loads.
#[pyfunction]
#[pyo3(signature = (futures, /))]
pub fn gather<'py>(futures: &Bound<'py, PyTuple>) -> PyResult<Option<Bound<'py, Load>>> {
    Load::gather(futures)
}

impl Load {
    /// A load that ends as `leader` does. The last follower to give up cancels the leader.
    fn follow<'py>(leader: &Bound<'py, Self>) -> PyResult<Option<Bound<'py, Self>>> {
        let py = leader.py();
        // A cached leader may be from an earlier loop.
        let running = Some(running_loop(py)?).filter(|running| !running.is_none());
        let event_loop = running.map(Bound::unbind).or_else(|| leader.get().get_loop(py));
        let done = matches!(leader.get().state.locked().outcome, Some(Outcome::Value(_)));
        let here = leader.get().is_on(event_loop.as_ref());
        if done && here {
            // No caller can cancel it any more, so all may share it.
            return Ok(Some(leader.clone()));
        }
        if !here && !leader.get().done() {
            return Ok(None);
        }
        let source = Some(Source::Leader(leader.clone().unbind()));
        let follower = Self::create(py, event_loop, State { source, owed: 1, ..State::default() })?;
        leader.get().lead(&follower, 0)?;
        Ok(Some(follower))
    }

    /// `asyncio.gather` with no callback for each, if all are loads and there is at least one.
    fn gather<'py>(leaders: &Bound<'py, PyTuple>) -> PyResult<Option<Bound<'py, Self>>> {
        let py = leaders.py();
        let loads: Result<Vec<_>, _> = leaders.iter().map(Bound::cast_into_exact::<Self>).collect();
        let Ok(loads) = loads else { return Ok(None) };
        let Some(first) = loads.first() else { return Ok(None) };
        let source = Some(Source::Leaders(leaders.clone().unbind()));
        let state = State {
            source,
            owed: loads.len(),
            many: Many::new(loads.len(), false),
            ..State::default()
        };
        let follower = Self::create(py, first.get().get_loop(py), state)?;
        loads
            .iter()
            .enumerate()
            .try_for_each(|(position, each)| each.get().lead(&follower, position))?;
        Ok(Some(follower))
    }

    /// Has this load's outcome answer a new follower, at `position`.
    fn lead(&self, follower: &Bound<'_, Self>, position: usize) -> PyResult<()> {
        let mut state = self.state.locked();
        let Some(outcome) = &state.outcome else {
            state.followers.push(Waiter { load: follower.clone().unbind(), position });
            state.following += 1;
            return Ok(());
        };
        let outcome = outcome.clone_ref(follower.py());
        state.unseen = false;
        drop(state);
        Self::answer(follower, position, &outcome, &mut Woken::default()).map(drop)
    }

    pub(super) fn lose_follower(slf: &Bound<'_, Self>) -> PyResult<()> {
        let mut state = slf.get().state.locked();
        state.following = state.following.saturating_sub(1);
        let unwanted = state.following == 0;
        drop(state);
        if unwanted { Self::give_up(slf, Outcome::Cancelled(None)).map(drop) } else { Ok(()) }
    }

    fn is_on(&self, event_loop: Option<&Py<PyAny>>) -> bool {
        self.event_loop.as_ref().map(Py::as_ptr) == event_loop.map(Py::as_ptr)
    }

    pub(super) fn answer_followers(
        &self,
        py: Python<'_>,
        followers: &Few<Waiter>,
        outcome: &Outcome,
        woken: &mut Woken,
    ) -> PyResult<()> {
        for Waiter { load, position } in followers.iter() {
            if load.get().is_on(self.event_loop.as_ref()) {
                Self::answer(load.bind(py), *position, outcome, woken)?;
            } else {
                let mut elsewhere = Woken::default();
                Self::answer(load.bind(py), *position, outcome, &mut elsewhere)?;
                elsewhere.schedule(py, load.get().event_loop.as_ref())?;
            }
        }
        Ok(())
    }
}
