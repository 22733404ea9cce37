//! Splits PTX into words and punctuation.

pub type Result<T = ()> = std::result::Result<T, String>;

pub struct Tokens<'a> {
    rest: &'a str,
    /// The line of the last token that was taken or looked at.
    pub line: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, line: 1 }
    }

    /// The next token, which is empty at the end of the text.
    pub fn peek(&mut self) -> &'a str {
        self.skip_blanks();
        let in_word = |c: char| c.is_ascii_alphanumeric() || "_$%.".contains(c);
        let len = match self.rest.chars().next() {
            None => 0,
            Some('"') => self.rest[1..].find('"').map_or(1, |end| end + 2),
            Some(c) if in_word(c) => self.rest.find(|c| !in_word(c)).unwrap_or(self.rest.len()),
            Some(c) => c.len_utf8(),
        };
        &self.rest[..len]
    }

    pub fn take(&mut self) -> Result<&'a str> {
        let token = self.peek();
        self.rest = &self.rest[token.len()..];
        if token.is_empty() { Err("the text ends too soon".into()) } else { Ok(token) }
    }

    /// Takes the next token if it is `wanted`.
    pub fn accept(&mut self, wanted: &str) -> bool {
        self.peek() == wanted && self.take().is_ok()
    }

    pub fn expect(&mut self, wanted: &str) -> Result {
        match self.take()? {
            found if found == wanted => Ok(()),
            found => Err(format!("expected `{wanted}`, and found `{found}`")),
        }
    }

    /// Takes an integer, or the bits of a float such as `0f3F800000`.
    pub fn number(&mut self) -> Result<u64> {
        let negative = self.accept("-");
        let token = self.take()?;
        let digits = token.trim_end_matches('U');
        let value = match digits.split_at_checked(2) {
            Some(("0x" | "0X", hex)) => u64::from_str_radix(hex, 16),
            Some(("0f" | "0F", hex)) if !negative => u64::from_str_radix(hex, 16),
            _ => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
        };
        let value = value.map_err(|_| format!("expected a number, and found `{token}`"))?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// Takes a size or a count. The limit keeps sums and products of them from overflowing.
    pub fn count(&mut self) -> Result<usize> {
        match self.number()? {
            count @ 1..=0xF_FFFF => Ok(count as usize),
            count => Err(format!("the size {count} is out of range")),
        }
    }

    /// Takes items with commas between them, and then `end`.
    pub fn list<T>(
        &mut self,
        end: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn skip_blanks(&mut self) {
        loop {
            let len = if self.rest.starts_with("//") {
                self.rest.find('\n').unwrap_or(self.rest.len())
            } else if self.rest.starts_with("/*") {
                self.rest.find("*/").map_or(self.rest.len(), |end| end + 2)
            } else {
                self.rest.len() - self.rest.trim_start().len()
            };
            if len == 0 {
                return;
            }
            self.line += self.rest[..len].matches('\n').count();
            self.rest = &self.rest[len..];
        }
    }
}
