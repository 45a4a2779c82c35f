//! What each kind of frame begins or ends.

use super::{Control, Destination, Rules, Rx, violation};
use crate::config::MAX_OPERATIONS;
use crate::device::Exposure;
use crate::engine::arrivals::{Arrival, Body, Offered};
use crate::engine::credit::cost;
use crate::engine::outgoing::Stage;
use crate::engine::post::Status;
use crate::engine::tables::Tables;
use crate::engine::target::{Access, PROMPT_GET};
use crate::engine::transfers::Goal;
use crate::engine::transmit::Tx;
use crate::memory::HAS_ROOM_FOR_CODE;
use crate::wire::{self, Credit, Data, Frame, Offer};
use crate::{Envelope, ErrorKind, Result, error};

impl Rx {
    pub(super) fn on_frame(
        &mut self,
        frame: Frame,
        rules: Rules,
        tx: &mut Tx,
        tables: &mut Tables,
    ) -> Result<Option<Control>> {
        let (peer, unasked) = (self.peer, |what| move || violation(what));
        match frame {
            Frame::Tiny(_) | Frame::TinyData(_) | Frame::TinyWide(_) | Frame::Eager(_) => {
                if let Some((envelope, len)) = frame.message() {
                    self.on_eager(envelope, len, tx, tables)?;
                }
            }
            Frame::Offer(offer) => self.on_offer(offer, rules, tx, tables)?,
            Frame::Withdraw(withdraw) => self.on_withdraw(withdraw.ticket.get(), tx, tables),
            Frame::Pull(pull) => {
                let pulled = tx.on_pull(peer, pull, &mut tables.backlog);
                pulled.ok_or_else(unasked("a pull of what was not offered"))?;
            }
            Frame::Data(data) => self
                .on_data(data, tables)
                .ok_or_else(unasked("data that was not asked for"))?,
            Frame::Finish(finish) => {
                let finished =
                    tx.on_finish(peer, finish, &mut tables.backlog, &mut tables.completions);
                finished.ok_or_else(unasked("an answer to no operation"))?;
            }
            Frame::Echo(echo) => tx.answer(echo.ticket.get(), None),
            Frame::Ask(ask) => self.on_ask(ask.need.get(), tx, tables),
            Frame::Refund(refund) => tables
                .arrivals
                .budget()
                .refund(&mut self.window, refund.amount.get()),
            Frame::Put(put) => {
                let access = self
                    .admit(rules)
                    .and_then(|()| tables.target.begin_put(&put, &mut tables.completions));
                self.expect_access(access, &put.access, put.access.len.get(), tables);
            }
            Frame::PutOffer(wire::PutOffer { put, exposure }) => {
                let access = self
                    .admit(rules)
                    .and_then(|()| tables.target.begin_put(&put, &mut tables.completions));
                self.serve_access(access, &put.access, exposure, tx, tables);
            }
            Frame::Get(get) => {
                let access = self
                    .admit(rules)
                    .and_then(|()| tables.target.begin_get(&get.access));
                self.serve_access(access, &get.access, get.exposure, tx, tables);
            }
            Frame::Atomic(atomic) => {
                let access = self
                    .admit(rules)
                    .and_then(|()| tables.target.begin_atomic(&atomic));
                self.expect_access(access, &atomic.access, atomic.payload.get().into(), tables);
            }
            Frame::Credit(credit) => return Ok(Some(Control::Credit(credit))),
            Frame::Gate(gate) => return Ok(Some(Control::Gate(gate))),
            Frame::Release(release) => return Ok(Some(Control::Release(release))),
            Frame::Goodbye(goodbye) => return Err(goodbye.error()),
            Frame::Pad(wire::Pad { zeros: _zeros }) => {}
        }
        Ok(None)
    }

    /// The start of an eager message whose payload is not all at hand.
    fn on_eager(
        &mut self,
        envelope: Envelope,
        len: usize,
        tx: &mut Tx,
        tables: &mut Tables,
    ) -> Result<()> {
        self.transfers.reserve()?;
        let status = Status::new(self.peer, envelope, len as u64);
        let matched = tables.take_match(&mut self.posted, (self.peer, envelope), status.len);
        self.destination = if let Some(index) = matched {
            if self.note_matched(len) {
                self.repay(tx, tables);
            }
            let index = self
                .transfers
                .expect(Goal::Receive { index, status }, 0, tables);
            Destination::Transfer {
                index,
                is_whole: true,
            }
        } else {
            self.hold(len)?;
            let bytes = tables.arrivals.pool().take(len);
            let bytes = bytes.inspect_err(|_| _ = self.window.release(cost(len)))?;
            Destination::Stash {
                envelope,
                len,
                bytes,
            }
        };
        self.framer.expect(status.len);
        Ok(())
    }

    fn on_offer(
        &mut self,
        offer: Offer,
        rules: Rules,
        tx: &mut Tx,
        tables: &mut Tables,
    ) -> Result<()> {
        let (envelope, ticket) = (Envelope::from(offer.label), offer.ticket.get());
        let status = Status::new(self.peer, envelope, offer.len.get());
        (tx.traffic).update(|it| it.rendezvous_received.note(status.len));
        self.transfers.reserve()?;
        let matched = tables.take_match(&mut self.posted, (self.peer, envelope), status.len);
        if let Some(index) = matched {
            let exposure = self.exposed(offer.exposure);
            self.transfers.fetch(
                Goal::Receive { index, status },
                ticket,
                exposure,
                tx,
                tables,
            );
        } else if rules.is_closing {
            tx.answer(ticket, Some(ErrorKind::Closed));
        } else if rules.max_operations.is_some_and(|most| self.offers >= most) {
            let setting = MAX_OPERATIONS.name;
            return Err(error!(
                Exhausted,
                "more of the peer's messages are unmatched than {setting} allows"
            ));
        } else {
            let (exposure, link_number) = (offer.exposure, self.link_number);
            let body = Body::Offered(Offered {
                ticket,
                exposure,
                link_number,
            });
            tables
                .arrivals
                .keep(self.arrival(envelope, status.len, body))?;
            self.offers += 1;
            tx.traffic.update(|it| it.unexpected += 1);
        }
        Ok(())
    }

    /// An offer that has matched, or been claimed, goes on as if this had not come.
    fn on_withdraw(&mut self, ticket: u64, tx: &mut Tx, tables: &mut Tables) {
        if HAS_ROOM_FOR_CODE && tables.arrivals.withdraw(self.peer, self.epoch, ticket) {
            self.offers -= 1;
            tx.answer(ticket, Some(ErrorKind::Cancelled));
        }
    }

    pub(super) fn arrival(&self, envelope: Envelope, len: u64, body: Body) -> Arrival {
        Arrival {
            envelope,
            len,
            source: self.peer,
            epoch: self.epoch,
            body,
        }
    }

    fn on_data(&mut self, data: Data, tables: &Tables) -> Option<()> {
        let (ticket, len) = (data.ticket.get(), data.len.get() as usize);
        self.destination = if let Some(index) = self.transfers.find_arriving(ticket, len) {
            Destination::Transfer {
                index,
                is_whole: false,
            }
        } else {
            let index = tables.backlog.records().find_pending(ticket)?;
            let op = &tables.backlog.records()[index];
            let fits = matches!(op.stage, Stage::Awaiting { received } if len <= op.results()?.len() - received);
            (fits && op.peer == self.peer).then_some(Destination::Results(index))?
        };
        self.framer.expect(len as u64);
        Some(())
    }

    fn on_ask(&mut self, need: u64, tx: &mut Tx, tables: &mut Tables) {
        let amount = tables
            .arrivals
            .budget()
            .extend(&mut self.window, need)
            .into();
        let answer = if self.window.unspent() >= need {
            Credit::ENOUGH
        } else {
            Credit::NO_MORE
        };
        tx.frame(Credit { amount, answer });
    }

    /// Makes room for one more access of the peer's.
    fn admit(&mut self, rules: Rules) -> Result<(), ErrorKind> {
        if rules
            .max_operations
            .is_some_and(|most| self.transfers.len() >= most)
        {
            return Err(ErrorKind::Exhausted);
        }
        self.transfers.reserve().map_err(|error| error.kind())
    }

    /// For an access whose `payload` bytes follow its frame.
    fn expect_access(
        &mut self,
        access: Result<Access, ErrorKind>,
        frame: &wire::Access,
        payload: u64,
        tables: &mut Tables,
    ) {
        let ticket = frame.ticket.get();
        self.destination = match access {
            Ok(access) => {
                let index = self.transfers.expect(Goal::Access(access), ticket, tables);
                Destination::Transfer {
                    index,
                    is_whole: true,
                }
            }
            Err(why) => Destination::Refused { ticket, why },
        };
        self.framer.expect(payload);
    }

    /// For an access that brings no payload.
    fn serve_access(
        &mut self,
        access: Result<Access, ErrorKind>,
        frame: &wire::Access,
        exposure: Exposure,
        tx: &mut Tx,
        tables: &mut Tables,
    ) {
        // The initiator counts on a prompt answer only if it exposed nothing.
        let is_prompt =
            |it: &Access| it.is_get() && it.len() <= PROMPT_GET && exposure == Exposure::default();
        let (ticket, usable) = (frame.ticket.get(), self.exposed(exposure));
        match access {
            Ok(get) if is_prompt(&get) => self.transfers.answer_get(get, ticket, tx, tables),
            Ok(access) => self
                .transfers
                .fetch(Goal::Access(access), ticket, usable, tx, tables),
            Err(why) => tx.answer(ticket, Some(why)),
        }
    }
}
