// The fake timers of one deployment. No scheduled function runs until its time is moved on.
import { AsyncResource } from "node:async_hooks";
import { setImmediate as settled } from "node:timers/promises";

export class Clock {
  now = Date.now();
  #timers = [];
  #working = 0;

  setTimeout(callback, delay) {
    this.#timers.push({ at: this.now + Math.max(Math.ceil(delay), 1), fire: AsyncResource.bind(callback) });
    this.#timers.sort((a, b) => a.at - b.at);
  }

  sleep(delay) {
    return new Promise((resolve) => this.setTimeout(resolve, delay));
  }

  /** Time stands still during `work`, which may need real turns of the loop, as a file does. */
  stoppedFor(work) {
    this.#working += 1;
    return work.finally(() => (this.#working -= 1));
  }

  /** Fires timers in order, until `span` has passed or `enough()` holds. */
  async advance(span, enough) {
    const end = this.now + span;
    while (this.#timers[0]?.at <= end && !enough()) {
      const { at, fire } = this.#timers.shift();
      this.now = at;
      fire();
      do await settled();
      while (this.#working);
    }
    if (!enough()) this.now = end;
  }
}
