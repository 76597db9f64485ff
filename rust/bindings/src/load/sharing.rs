//! What a caching loader needs: futures of its callers' own over the loads that it keeps.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::cpython::loop_ref::LoopRef;
use crate::load::outcome::Outcome;
use crate::load::state::{Ended, Load, Source, State, Waiter};

/// A load that ends as `leader` does, on the `running` loop or else the leader's. The last follower
/// to give up cancels the leader. None if the leader is cancelled, or waits on another loop, which
/// may never run again.
#[inline(always)]
pub fn follow<'py>(
    leader: &Bound<'py, Load>,
    running: Option<&Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, Load>>> {
    let py = leader.py();
    let leaders = leader.get().own_loop(py);
    let other_loop = running.filter(|running| !leaders.is_some_and(|each| each.is(running)));
    let here = other_loop.is_none();
    match leader.get().state.locked().outcome {
        // No caller can cancel it any more, so all may share it.
        Some(Outcome::Value(_)) if here => return Ok(Some(leader.clone())),
        Some(Outcome::Cancelled(_)) => return Ok(None),
        None if !here => return Ok(None),
        _ => {}
    }
    let event_loop = match other_loop {
        None => leader.get().event_loop.as_ref().map(|each| each.clone_ref(py)),
        Some(other) => Some(LoopRef::new(other)?),
    };
    let source = Source::Leader(leader.clone().unbind());
    let follower = Load::single(py, event_loop, None, Some(source))?;
    lead(leader.get(), &follower, 0)?;
    Ok(Some(follower))
}

/// `asyncio.gather` with no callback for each future. None unless there are some, and all are loads.
#[pyfunction]
#[pyo3(signature = (futures, /))]
pub fn gather<'py>(futures: &Bound<'py, PyTuple>) -> PyResult<Option<Bound<'py, Load>>> {
    let py = futures.py();
    let loads: Result<Vec<_>, _> = futures.iter().map(Bound::cast_into_exact::<Load>).collect();
    let Ok(loads) = loads else { return Ok(None) };
    let Some(first) = loads.first() else { return Ok(None) };
    let event_loop = first.get().event_loop.as_ref().map(|each| each.clone_ref(py));
    let state = State::many(Source::Leaders(futures.clone().unbind()), loads.len(), false);
    let follower = Load::create(py, event_loop, None, state)?;
    for (position, each) in loads.iter().enumerate() {
        lead(each.get(), &follower, position)?;
    }
    Ok(Some(follower))
}

/// Has the leader's outcome answer a new follower, at `position`.
#[inline(always)]
fn lead(leader: &Load, follower: &Bound<'_, Load>, position: usize) -> PyResult<()> {
    let mut state = leader.state.locked();
    let Some(outcome) = &state.outcome else {
        state.followers.push(Waiter::new(follower, position));
        state.following += 1;
        return Ok(());
    };
    let outcome = outcome.clone_ref(follower.py());
    state.unread = false;
    drop(state);
    // The caller has not seen the follower yet, so there is nobody to wake.
    Load::answer(follower, position, outcome, &mut Ended::default()).map(drop)
}
