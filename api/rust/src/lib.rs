//! Tagged messages, remote reads and writes, and atomics for parallel jobs.
