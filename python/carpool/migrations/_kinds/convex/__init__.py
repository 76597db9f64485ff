"""A migration of Convex's `@convex-dev/migrations` component, run over HTTP."""
