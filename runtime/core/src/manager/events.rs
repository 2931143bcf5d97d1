//! What goes into a manager, and what comes out.

use crate::{Answer, Buffer, Clock, Message, Rank, Request, Snapshot, Span, Work};

/// Something that happens to a manager.
#[derive(Debug)]
pub enum Event {
    /// The trainer asks for something.
    Request(Request),
    /// The trainer has exited with success.
    Exited,
    /// A neighbour has sent a message.
    Message(Rank, Message),
    /// The oldest item of work is done, with what it measured.
    Done(Vec<f64>),
    /// The time of [`Manager::alarm`](crate::Manager::alarm) has come, or chunks have been unpinned.
    Alarm,
    /// The last commit is wanted as [`Action::Save`].
    Save,
}

/// Something that a manager needs done, in the order given.
#[derive(Debug)]
pub enum Action {
    /// Allocate so many bytes.
    Allocate(Buffer, usize),
    /// Give this back, once the work before it is done.
    Free(Buffer),
    /// Queue this, and report [`Event::Done`].
    Run(Work),
    /// The same, but it must be done even if the attempt ends. It needs no other rank.
    Commit(Work),
    /// Time the next exchange as this. It comes only [when asked for](crate::Manager::set_profiled).
    Label(Box<Span>),
    /// Training has come this far for good.
    Committed(Clock),
    /// Write this, as it is after the work so far, into a checkpoint.
    Save(Snapshot),
    /// Send this to a neighbour.
    Send(Rank, Message),
    /// Answer the trainer.
    Answer(Answer),
    /// Every trainer of the job has exited with success.
    Finish,
}
