// Keeps the page up to date while a backfill runs.
"use strict";
{
  const INTERVAL_MS = 2000;
  const shown = () => document.getElementById("carpool-backfills");

  // Only what differs is replaced, so that a click or a selection survives a refresh.
  const update = (old, fresh) => {
    if (old.isEqualNode(fresh)) return;
    const alike =
      old.childNodes.length === fresh.childNodes.length &&
      old.cloneNode().isEqualNode(fresh.cloneNode());
    if (!alike) return old.replaceWith(fresh);
    const children = [...fresh.childNodes];
    [...old.childNodes].forEach((child, at) => update(child, children[at]));
  };

  const refresh = async () => {
    let fresh = null;
    try {
      const response = await fetch(location.href);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      fresh = response.redirected ? null : page.getElementById("carpool-backfills");
    } catch {
      // The server is restarting, or the network is down. The note below says so.
    }
    document.getElementById("carpool-stale").hidden = fresh !== null;
    if (fresh !== null) update(shown(), fresh);
  };

  const poll = () => {
    if (!shown().hasAttribute("data-live")) return;
    setTimeout(async () => {
      if (!document.hidden) await refresh();
      poll();
    }, INTERVAL_MS);
  };
  poll();
}
