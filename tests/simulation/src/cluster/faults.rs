//! What can happen to a process or to the network.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tagwire_core::{Instant, Platform};

use super::{Cluster, Farewell, Life, Pid, SILENCE, pair};

impl Cluster {
    /// Has a process make no progress for a while.
    pub fn compute(&mut self, pid: Pid, time: Duration) {
        let process = &mut self.processes[pid];
        process.computes_until = self.network.now() + time;
        self.alarms.remove(&(process.due, pid));
        process.due = Instant::NEVER;
        self.wake(pid, Instant(0));
    }

    /// Kills a process, and starts another on its port.
    pub fn kill(&mut self, pid: Pid) -> Pid {
        let port = self.processes[pid].port;
        self.network.kill(port);
        self.end(pid, Life::Killed);
        self.spawn(port)
    }

    /// Has a process start to close gracefully, and starts another on a new port.
    pub fn close(&mut self, pid: Pid, farewell: Farewell) -> Pid {
        self.processes[pid].life = Life::Closing(farewell);
        self.engine(pid).begin_close();
        self.spawn(self.free_port())
    }

    fn free_port(&self) -> u32 {
        self.by_port.last_key_value().unwrap().0 + 1
    }

    pub fn disconnect(&mut self, owner: Pid, other: Pid) {
        self.cut.insert(pair(owner, other));
        self.reported.insert(pair(owner, other));
        let peer = self.peer(owner, other);
        self.engine(owner).disconnect(peer);
    }

    /// Connects, afresh if the peer was lost.
    pub fn connect(&mut self, owner: Pid, other: Pid) {
        self.is_connected(owner, other);
        let peer = self.peer(owner, other);
        if let Err(error) = self.engine(owner).connect(peer) {
            self.note_failure(owner, other, &error);
        }
    }

    pub fn is_connected(&mut self, owner: Pid, other: Pid) -> bool {
        let (id, engine) = (
            self.processes[other].address.id(),
            &self.processes[owner].engine,
        );
        let state = (engine.as_ref()).and_then(|it| Some(it.is_connected(it.find_peer(id)?)));
        if let Some(Err(error)) = &state {
            self.note_failure(owner, other, error);
        }
        state == Some(Ok(true))
    }

    pub fn pause(&mut self, pid: Pid) {
        self.processes[pid].life = Life::Paused;
        self.engine(pid).pause();
    }

    pub fn resume(&mut self, pid: Pid) {
        if self.processes[pid].life == Life::Paused {
            self.processes[pid].life = Life::Running;
            self.engine(pid).resume();
        }
    }

    /// Restarts a process whose pause has drained its links, and tells all who know it.
    pub fn restart(&mut self, pid: Pid, keeps_port: bool) -> bool {
        if !self.engine(pid).is_paused() {
            return false;
        }
        let id = self.processes[pid].address.id();
        let knows_it = |other: &Pid| {
            let engine = self.processes[*other].engine.as_ref();
            engine.is_some_and(|engine| engine.find_peer(id).is_some())
        };
        let acquainted: Vec<_> = (0..self.processes.len()).filter(knows_it).collect();
        for &other in &acquainted {
            if self.is_connected(pid, other) {
                self.carried_over.insert(pair(pid, other));
            } else if !self.carried_over.contains(&pair(pid, other)) {
                // A first call may be on its way to the old port.
                self.cut.insert(pair(pid, other));
            }
        }
        let port = match keeps_port {
            true => self.processes[pid].port,
            false => self.free_port(),
        };
        let mut engine = self.processes[pid].engine.take().unwrap();
        let platform: Arc<dyn Platform> = Arc::new(self.network.clone());
        engine
            .restart(|| Ok((platform, self.devices(port))))
            .unwrap();
        let process = &mut self.processes[pid];
        (process.address, process.port) = (*engine.address(), port);
        process.engine = Some(engine);
        self.by_port.insert(port, pid);
        acquainted.into_iter().for_each(|it| _ = self.peer(it, pid));
        true
    }

    /// Cuts these processes off from the rest, until the next call.
    pub fn partition(&mut self, island: &[Pid]) {
        let ports = island.iter().map(|pid| self.processes[*pid].port);
        self.network.world().weather.island = ports.collect();
    }

    /// A partition that lasts until both sides have given up, or nearly so.
    pub fn outage(&mut self, island: &[Pid], excess: Duration) {
        let all = 0..self.processes.len();
        let inside: BTreeSet<_> = island.iter().copied().collect();
        for pid in all.clone() {
            self.wake_up(pid);
        }
        for outsider in all.filter(|pid| !inside.contains(pid)) {
            (self.cut).extend(inside.iter().map(|insider| pair(*insider, outsider)));
        }
        self.partition(island);
        self.pass(SILENCE - Duration::from_secs(1) + excess);
        self.partition(&[]);
    }

    /// Ends a pause, and triggers all that is held.
    pub(super) fn wake_up(&mut self, pid: Pid) {
        self.resume(pid);
        if self.is_open(pid) && !self.processes[pid].held.is_empty() {
            self.trigger(pid, 1000);
        }
    }

    /// Starts or goes on to revoke the lane of an initiator.
    pub fn revoke(&mut self, initiator: Pid, target: Pid) {
        if let Some(lane) = self.lanes.get_mut(&(initiator, target)) {
            lane.is_revoked = true;
            if lane.frozen.is_none() && lane.region.try_revoke() {
                lane.frozen = Some(lane.contents());
            }
        }
    }
}
