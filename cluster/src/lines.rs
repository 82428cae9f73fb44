//! Collects a script's output, and passes each line on once it is whole.

use std::io;

use crate::Output;

pub struct Lines<'a> {
    bytes: Vec<u8>,
    /// Where the unfinished line starts.
    start: usize,
    seen: &'a dyn Fn(&str),
}

impl<'a> Lines<'a> {
    pub fn new(seen: &'a dyn Fn(&str)) -> Self {
        Self { bytes: Vec::new(), start: 0, seen }
    }

    /// `rest` is what the script's connection gave beside these lines.
    pub fn before(self, rest: Output) -> Output {
        Output { text: String::from_utf8_lossy(&self.bytes).into_owned() + &rest.text, ..rest }
    }
}

impl io::Write for Lines<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.bytes.extend(part);
            if part.ends_with(b"\n") {
                (self.seen)(String::from_utf8_lossy(&self.bytes[self.start..]).trim_end());
                self.start = self.bytes.len();
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, io::Write};

    use super::*;

    #[test]
    fn a_line_is_seen_whole_however_it_arrives() {
        let all = RefCell::new(Vec::new());
        let seen = |line: &str| all.borrow_mut().push(line.to_owned());
        let mut lines = Lines::new(&seen);
        ["o", "ne\r\ntwo\nth", "ree"].iter().for_each(|it| lines.write_all(it.as_bytes()).unwrap());
        assert_eq!(*all.borrow(), ["one", "two"]);
        let rest = Output { succeeded: true, text: "!".into() };
        assert_eq!(lines.before(rest).text, "one\r\ntwo\nthree!");
    }
}
