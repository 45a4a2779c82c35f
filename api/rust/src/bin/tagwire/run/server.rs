//! The PMI-1 server, without its I/O.

use std::collections::HashMap;

use tagwire::Result;
use tagwire::pmi::{Line, MAX_VALUE};
use tagwire::raw::error;

/// What a request leads to.
pub enum Answer {
    Reply(String),
    /// The barrier is over, and every rank is told so.
    Release(&'static str),
    Wait,
    Abort(u8),
}

pub struct Server {
    size: usize,
    keeps_going: bool,
    values: HashMap<String, String>,
    /// Held back until the next barrier, so that a rank's second program cannot replace what
    /// another rank's first is still reading.
    staged: Vec<(String, String)>,
    in_barrier: Vec<bool>,
    arrivals: usize,
}

impl Server {
    pub fn new(size: usize, keeps_going: bool) -> Self {
        let one_host = format!("(vector,(0,1,{size}))");
        Self {
            size,
            keeps_going,
            values: HashMap::from([("PMI_process_mapping".into(), one_host)]),
            staged: Vec::new(),
            in_barrier: Vec::new(),
            arrivals: 0,
        }
    }

    /// Whether other ranks are in a barrier that `rank` has not entered.
    pub fn awaits(&self, rank: usize) -> bool {
        self.arrivals > 0 && !self.in_barrier[rank]
    }

    /// Gives up the barrier, and returns the ranks that are in it.
    pub fn break_barrier(&mut self) -> Vec<usize> {
        self.arrivals = 0;
        let ranks = self.in_barrier.drain(..).zip(0..);
        ranks
            .filter_map(|(is_in, rank)| is_in.then_some(rank))
            .collect()
    }

    pub fn answer(&mut self, rank: usize, request: &Line) -> Result<Answer> {
        let reply = match request.command() {
            "init" => {
                let code = -i32::from(request.get("pmi_version") != Some("1"));
                // This word stops a `Job` that fails from asking for the end of the others.
                let more = if self.keeps_going {
                    " keep_going=1"
                } else {
                    ""
                };
                format!("response_to_init rc={code} pmi_version=1 pmi_subversion=1{more}")
            }
            "get_maxes" => {
                format!("maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={MAX_VALUE}")
            }
            "get_appnum" => "appnum rc=0 appnum=0".into(),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.size),
            // MPICH derives the names of its shared files from this.
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname=tagwire_{}", std::process::id()),
            "put" => {
                let entry = (request.require("key")?, request.require("value")?);
                self.staged.push(entry);
                "put_result rc=0".into()
            }
            "get" => match self.values.get(&request.require::<String>("key")?) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=-1 msg=no_such_key".into(),
            },
            "barrier_in" => return Ok(self.arrive(rank)),
            "finalize" => "finalize_ack rc=0".into(),
            "abort" => {
                let code = request.require::<i32>("exitcode").unwrap_or(1);
                return Ok(Answer::Abort((code as u8).max(u8::from(code != 0))));
            }
            other => {
                return Err(error!(
                    Unsupported,
                    "the PMI request {other:?} is not served"
                ));
            }
        };
        Ok(Answer::Reply(reply))
    }

    fn arrive(&mut self, rank: usize) -> Answer {
        self.in_barrier.resize(self.size, false);
        self.arrivals += usize::from(!std::mem::replace(&mut self.in_barrier[rank], true));
        if self.arrivals < self.size {
            return Answer::Wait;
        }
        self.arrivals = 0;
        self.in_barrier.clear();
        self.values.extend(self.staged.drain(..));
        Answer::Release("barrier_out rc=0")
    }
}
