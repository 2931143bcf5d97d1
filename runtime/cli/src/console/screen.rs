//! Decides what to write for all that a job's processes say. It does no IO and reads no clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use shardkeep_pod::Progress;

use super::lines::{Lines, plain, prefix};
use super::meter::Meter;
use super::tracebacks::{Shown, Traceback, without_torchs_prefix};

/// How long the ranks that repeat a traceback are collected for one line.
const COLLECT_TIME: Duration = Duration::from_millis(500);

/// A pod's notice is left out if another has given it this recently.
const ECHO_TIME: Duration = Duration::from_secs(10);

/// How often a log gets the progress.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);

/// The most unfinished lines at the bottom of a terminal.
const MAX_LIVE_LINES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stream {
    Out,
    Err,
}

pub type Source = (usize, Stream);

pub enum Message {
    /// What a rank has written. No bytes end its stream.
    Output(Source, Vec<u8>),
    /// In a recorded log, some time passes here.
    Pause,
    /// A line of shardkeep's own, with the index of its pod if a pod has said it.
    Notice(Option<usize>, String),
    Progress(Box<Progress>),
    /// What a rank's debugger has written. An unfinished last line is its prompt.
    Debugger(usize, String),
    /// The prompt has been answered, and a terminal has or has not shown the newline.
    Answered {
        is_echoed: bool,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    /// Whether lines carry their rank.
    pub has_prefixes: bool,
    /// The one rank to show.
    pub only: Option<usize>,
    /// Whether the last lines may be drawn again.
    pub is_terminal: bool,
}

#[derive(Default)]
pub struct Screen {
    style: Style,
    lines: BTreeMap<Source, Lines>,
    reading: BTreeMap<Source, Traceback>,
    shown: Shown,
    /// An exception that was shown before, the ranks that have raised it again, and when the first did.
    repeated: Option<(Stream, Vec<u8>, BTreeSet<usize>, Instant)>,
    notices: VecDeque<(Instant, usize, String)>,
    meter: Meter,
    /// The progress that a log last got, and when.
    logged: Option<(Instant, String)>,
    prompt: Option<String>,
    /// What is at the bottom of the terminal, with the cursor at its end.
    drawn: String,
    writes: Vec<(Stream, Vec<u8>)>,
}

impl Screen {
    pub fn new(style: Style) -> Self {
        Self { style, ..Self::default() }
    }

    pub fn handle(&mut self, message: Message, now: Instant) {
        let Style { has_prefixes, only, is_terminal } = self.style;
        match message {
            Message::Output((rank, _), _) if only.is_some_and(|only| only != rank) => {}
            Message::Output((_, stream), bytes) if !has_prefixes && !is_terminal => {
                self.write(stream, &bytes)
            }
            Message::Output(source, bytes) if bytes.is_empty() => self.end(source, now),
            Message::Output(source, bytes) => {
                for line in self.lines.entry(source).or_default().push(&bytes, now) {
                    self.read(source, line, now);
                }
            }
            Message::Pause => self.close_tracebacks(Traceback::has_exception, now),
            Message::Notice(pod, line) => self.notice(pod, line, now),
            Message::Progress(progress) => self.meter.note(*progress, now),
            Message::Debugger(rank, text) => {
                for line in text.split_inclusive('\n') {
                    let line = self.prefix(rank) + line;
                    match line.ends_with('\n') || !is_terminal {
                        true => self.write(Stream::Err, line.as_bytes()),
                        false => self.prompt = Some(line),
                    }
                }
                if !text.ends_with('\n') {
                    self.prompt.get_or_insert_default();
                }
            }
            Message::Answered { is_echoed } => {
                self.draw();
                // The prompt stays on the screen.
                (self.prompt, self.drawn) = (None, String::new());
                if !is_echoed {
                    self.write(Stream::Err, b"\n");
                }
            }
        }
    }

    /// What to write now, in order.
    pub fn poll(&mut self, now: Instant) -> Vec<(Stream, Vec<u8>)> {
        self.close_tracebacks(|traceback| traceback.is_over(now), now);
        if self.repeated.as_ref().is_some_and(|(.., since)| now >= *since + COLLECT_TIME) {
            self.tell_repeats();
        }
        if self.style.is_terminal {
            self.draw();
        } else if self.prompt.is_none() {
            self.log_unfinished(now);
        }
        mem::take(&mut self.writes)
    }

    /// The last writes, and the tracebacks that have been shown.
    pub fn finish(mut self, now: Instant) -> (Vec<(Stream, Vec<u8>)>, Shown) {
        for source in Vec::from_iter(self.lines.keys().copied()) {
            self.end(source, now);
        }
        self.tell_repeats();
        self.erase();
        (self.writes, self.shown)
    }

    fn read(&mut self, source: Source, line: Vec<u8>, now: Instant) {
        if !self.style.has_prefixes {
            return self.show(source, &line);
        }
        let line = without_torchs_prefix(&line);
        if let Some(traceback) = self.reading.get_mut(&source).filter(|traceback| traceback.takes(line)) {
            traceback.push(line.to_vec(), now);
        } else if let Some(traceback) = Traceback::begin(line, now) {
            self.reading.insert(source, traceback);
        } else {
            self.show(source, line);
        }
    }

    fn end(&mut self, source: Source, now: Instant) {
        let rest = self.lines.remove(&source).and_then(|mut lines| lines.cut());
        match self.reading.remove(&source) {
            // Python ends every line of one, so the rank was killed in the middle of `rest`.
            Some(traceback) if !traceback.has_exception() => return self.fold(source, traceback, now),
            Some(traceback) => self.fold(source, traceback, now),
            None => {}
        }
        rest.into_iter().for_each(|line| self.show(source, &line));
    }

    fn close_tracebacks(&mut self, is_over: impl Fn(&Traceback) -> bool, now: Instant) {
        for (source, traceback) in
            Vec::from_iter(self.reading.extract_if(.., |_, traceback| is_over(traceback)))
        {
            self.fold(source, traceback, now);
        }
    }

    fn fold(&mut self, source @ (rank, stream): Source, traceback: Traceback, now: Instant) {
        if self.reading.values().any(|whole| traceback.is_cut_from(whole)) {
            return;
        }
        let (exception, news) = self.shown.fold(traceback, stream == Stream::Out);
        if let Some(exception) = exception {
            if self.repeated.as_ref().is_some_and(|(_, known, ..)| *known != exception) {
                self.tell_repeats();
            }
            self.repeated.get_or_insert((stream, exception, BTreeSet::new(), now)).2.insert(rank);
        }
        news.iter().for_each(|line| self.show(source, line));
    }

    fn tell_repeats(&mut self) {
        if let Some((stream, exception, ranks, _)) = self.repeated.take() {
            let start = prefix(ranges(&ranks));
            self.write(stream, &[start.as_bytes(), &exception, b" (its traceback is above)\n"].concat());
        }
    }

    fn notice(&mut self, pod: Option<usize>, line: String, now: Instant) {
        if let Some(pod) = pod {
            while self.notices.pop_front_if(|(at, ..)| now > *at + ECHO_TIME).is_some() {}
            if self.notices.iter().any(|(_, other, known)| *other != pod && *known == line) {
                return;
            }
            self.notices.push_back((now, pod, line.clone()));
        }
        // It may be about them.
        self.close_tracebacks(Traceback::has_exception, now);
        self.tell_repeats();
        self.write(Stream::Err, (line + "\n").as_bytes());
    }

    fn show(&mut self, (rank, stream): Source, line: &[u8]) {
        if self.repeated.as_ref().is_some_and(|(_, _, ranks, _)| ranks.contains(&rank)) {
            self.tell_repeats();
        }
        self.write(stream, &[self.prefix(rank).as_bytes(), line, b"\n"].concat());
    }

    fn prefix(&self, rank: usize) -> String {
        if self.style.has_prefixes { prefix(rank) } else { String::new() }
    }

    fn log_unfinished(&mut self, now: Instant) {
        let overdue =
            self.lines.iter_mut().filter_map(|(source, lines)| Some((*source, lines.cut_if_overdue(now)?)));
        for (source, line) in Vec::from_iter(overdue) {
            self.read(source, line, now);
        }
        let (at, logged) = self.logged.get_or_insert((now, String::new()));
        if now >= *at + PROGRESS_INTERVAL
            && let Some(line) = self.meter.line(false).filter(|line| line != logged)
        {
            self.write(Stream::Err, format!("shardkeep: {line}\n").as_bytes());
            self.logged = Some((now, line));
        }
    }

    /// Keeps the prompt, or else progress bars and the job's progress, at the bottom of the terminal.
    fn draw(&mut self) {
        let wanted = self.prompt.clone().unwrap_or_else(|| {
            let unfinished = self.lines.iter().map(|((rank, _), lines)| (*rank, lines.unfinished()));
            let bars = unfinished.filter(|(_, line)| !line.trim_ascii().is_empty()).take(MAX_LIVE_LINES);
            let bars = bars.map(|(rank, line)| self.prefix(rank) + &String::from_utf8_lossy(line));
            let rows = bars.chain(self.meter.line(true).map(|line| format!("shardkeep: {line}")));
            Vec::from_iter(rows.map(|row| plain(&row))).join("\n")
        });
        if wanted != self.drawn {
            self.erase();
            // A row that wrapped could not be erased.
            let rows =
                if self.prompt.is_some() { wanted.clone() } else { format!("\x1b[?7l{wanted}\x1b[?7h") };
            self.write(Stream::Err, rows.as_bytes());
            self.drawn = wanted;
        }
    }

    fn erase(&mut self) {
        let drawn = mem::take(&mut self.drawn);
        if !drawn.is_empty() {
            let up = "\x1b[A".repeat(drawn.matches('\n').count());
            self.write(Stream::Err, format!("\r{up}\x1b[J").as_bytes());
        }
    }

    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        self.erase();
        match self.writes.last_mut() {
            Some((last, known)) if *last == stream => known.extend_from_slice(bytes),
            _ => self.writes.push((stream, bytes.to_vec())),
        }
    }
}

/// Such as `0-2,5`.
fn ranges(ranks: &BTreeSet<usize>) -> String {
    let ranks = Vec::from_iter(ranks.iter().copied());
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(usize::to_string).collect(),
    };
    Vec::from_iter(ranks.chunk_by(|a, b| a + 1 == *b).map(range)).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEVERAL: Style = Style { has_prefixes: true, only: None, is_terminal: false };
    const FRAMES: &str = "Traceback (most recent call last):\n  File \"a.py\", line 1\n";

    fn said(rank: usize, text: &str) -> Message {
        Message::Output((rank, Stream::Err), text.into())
    }

    fn text(writes: Vec<(Stream, Vec<u8>)>) -> String {
        String::from_utf8(writes.into_iter().flat_map(|(_, bytes)| bytes).collect()).unwrap()
    }

    fn shown(style: Style, messages: impl IntoIterator<Item = Message>) -> (String, Shown) {
        let (mut screen, now) = (Screen::new(style), Instant::now());
        messages.into_iter().for_each(|message| screen.handle(message, now));
        let (writes, shown) = screen.finish(now);
        (text(writes), shown)
    }

    fn of_rank(rank: usize, text: &str) -> String {
        text.lines().map(|line| format!("[rank {rank}] {line}\n")).collect()
    }

    #[test]
    fn a_chain_that_ranks_share_is_shown_once_and_what_differs_is_kept() {
        let chain = format!("{FRAMES}KeyError: 1\n\nDuring handling\n\n{FRAMES}ValueError: no\ndata\n");
        let torchs: String = chain.lines().map(|line| format!("[rank1]: {line}\n")).collect();
        let other = format!("{FRAMES}KeyError: 2\n");
        let killed = format!("{FRAMES}KeyE");
        let ranks = [&chain, &torchs, &chain, &killed, &format!("{chain}pid 7\n"), &other];
        let (text, shown) = shown(SEVERAL, ranks.iter().enumerate().map(|(rank, text)| said(rank, text)));
        let repeats = "[rank 1-2,4] ValueError: no (its traceback is above)\n[rank 4] pid 7\n";
        assert_eq!(text, of_rank(0, &chain) + repeats + &of_rank(5, &other));
        assert_eq!(shown.abridge(&format!("Last:\n{other}  own")), "Last:\nKeyError: 2\n  own");
    }

    #[test]
    fn a_pods_stdout_neither_breaks_a_traceback_nor_is_hidden_with_it() {
        let mixed = |rank, text: String| Message::Output((rank, Stream::Out), text.into());
        let whole = format!("{FRAMES}KeyError: 1\nafter\n");
        let messages = [mixed(0, whole.replace("  File", "step 1\n  File")), mixed(1, whole.clone())];
        let repeat = of_rank(1, "KeyError: 1 (its traceback is above)\nafter");
        assert_eq!(shown(SEVERAL, messages).0, of_rank(0, &format!("step 1\n{whole}")) + &repeat);
    }

    #[test]
    fn what_killed_ranks_have_printed_of_a_traceback_is_left_out() {
        let whole = format!("{FRAMES}KeyError: 1\n");
        let messages = [said(0, FRAMES), said(1, &format!("{FRAMES}KeyError\n")), said(2, &whole)];
        assert_eq!(shown(SEVERAL, messages).0, of_rank(2, &whole));
    }

    #[test]
    fn a_traceback_of_a_rank_that_goes_on_is_not_held_back() {
        let (mut screen, now) = (Screen::new(SEVERAL), Instant::now());
        screen.handle(said(1, &format!("{FRAMES}KeyError: 1\n")), now);
        assert_eq!(text(screen.poll(now)), "");
        assert_eq!(text(screen.poll(now + COLLECT_TIME)), of_rank(1, &format!("{FRAMES}KeyError: 1")));
    }

    #[test]
    fn what_every_pod_says_is_shown_once_and_a_cut_line_does_not_join_the_next_attempts() {
        let notice = |pod| Message::Notice(Some(pod), "shardkeep: waiting".into());
        let messages = [said(0, "ha"), said(0, ""), notice(1), notice(0), said(0, "new\n")];
        assert_eq!(shown(SEVERAL, messages).0, "[rank 0] ha\nshardkeep: waiting\n[rank 0] new\n");
    }

    #[test]
    fn bars_and_progress_stay_at_the_bottom_of_a_terminal() {
        let (mut screen, now) = (Screen::new(Style { is_terminal: true, ..SEVERAL }), Instant::now());
        screen.handle(said(0, "\r1%\r2%"), now);
        screen.handle(said(1, "\r3%"), now);
        screen.handle(Message::Progress(Progress { step: 4, ..Progress::default() }.into()), now);
        let bottom = "\x1b[?7l[rank 0] 2%\n[rank 1] 3%\nshardkeep: step 4\x1b[?7h";
        assert_eq!([text(screen.poll(now)), text(screen.poll(now))], [bottom, ""]);
        screen.handle(Message::Output((1, Stream::Out), "hello\n".into()), now);
        assert_eq!(text(screen.poll(now)), format!("\r\x1b[A\x1b[A\x1b[J[rank 1] hello\n{bottom}"));
    }
}
