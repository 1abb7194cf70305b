//! Free text from the cluster: a log line, an Event's message, a container's argument. It may hold a secret.

use std::{fmt, sync::LazyLock};

use regex_lite::{Captures, Regex};
use serde::{Deserialize, Serialize, Serializer};

/// Only so much of a text is looked at, and the rest is never shown.
const MOST_READ: usize = 2000;
const LONGEST_QUOTATION: usize = 400;
const MASK: &str = "***";

/// A name that ends in one of these holds a secret. `secretName` and `--token-file` do not.
const SECRET_NAMES: &str =
    "token|password|passwd|passphrase|pwd|pass|secret|key|credentials?|auth|authorization|cookie|signature|dsn";

/// It can be searched as it is. It is shown only through [`Self::quoted`].
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct OutsideText(String);

impl OutsideText {
    /// For finding words and names in it. What this returns must not be shown.
    pub fn unmasked(&self) -> &str {
        &self.0
    }

    pub fn contains(&self, words: &str) -> bool {
        self.0.contains(words)
    }

    pub fn is_empty(&self) -> bool {
        self.0.trim().is_empty()
    }

    /// One line, in which whatever looks like a secret is masked.
    pub fn quoted(&self) -> String {
        let mut words = Vec::from_iter(self.0[..self.0.floor_char_boundary(MOST_READ)].split_whitespace());
        // The start of a secret that was cut off may no longer look like one.
        if self.0.len() > MOST_READ {
            words.pop();
        }
        // In hookwatch's own text, backticks mark a command.
        shortened(&masked(&words.join(" ").replace('`', "'")), LONGEST_QUOTATION)
    }
}

impl<T: Into<String>> From<T> for OutsideText {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for OutsideText {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.quoted().fmt(f)
    }
}

impl Serialize for OutsideText {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.quoted().serialize(serializer)
    }
}

/// Leaves out the middle, since an error says first what was tried and last why that failed.
pub fn shortened(text: &str, most_letters: usize) -> String {
    let letters = Vec::from_iter(text.chars());
    if letters.len() <= most_letters {
        return text.into();
    }
    let start = String::from_iter(&letters[..most_letters / 3]);
    let end = String::from_iter(&letters[letters.len() - most_letters * 2 / 3..]);
    let start = start.rsplit_once(' ').map_or(start.as_str(), |(whole_words, _)| whole_words);
    let end = end.split_once(' ').map_or(end.as_str(), |(_, whole_words)| whole_words);
    format!("{start} ... {end}")
}

fn masked(text: &str) -> String {
    // The first group of each pattern stays, and the rest of its match is masked.
    static PATTERNS: LazyLock<[Regex; 7]> = LazyLock::new(|| {
        let value = r#"(?:\\?"(?:\\.|[^"\\])*"?|'[^']*'?|[^ ]+)"#;
        [
            r"(-----BEGIN [A-Z ]*-----).*".to_owned(),
            // A Secret in a request that was logged whole.
            r#"(?i)(\b(?:data|stringData)\\?"? ?[:=] ?(?:map|\{)).*"#.to_owned(),
            r"(://)[^ ]*@".to_owned(),
            // A path or a query may be a token.
            r#"(://[^ /?"']*[/?])[^ "']+"#.to_owned(),
            r"(?i)(\b(?:bearer|basic) )[^ ]+".to_owned(),
            format!(r#"(?i)((?:{SECRET_NAMES})\\?["']? ?[:=]+>? ?){value}"#),
            format!(r"(?i)(--[a-z0-9_-]*(?:{SECRET_NAMES}) |\bpassword (?:is )?){value}"),
        ]
        .map(|pattern| Regex::new(&pattern).expect("the patterns are fixed"))
    });
    static LONG_WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?:sha256:)?[A-Za-z0-9+_=-]{16,}").expect("the pattern is fixed"));

    let keep_the_name = |found: &Captures| format!("{}{MASK}", &found[1]);
    let text = PATTERNS.iter().fold(text.to_owned(), |text, pattern| pattern.replace_all(&text, keep_the_name).into());
    let mask_if_random = |found: &Captures| if looks_random(&found[0]) { MASK.into() } else { found[0].to_owned() };
    LONG_WORD.replace_all(&text, mask_if_random).into()
}

/// Tokens and keys have long stretches of letters and digits mixed. Names and timestamps have dashes between short ones.
fn looks_random(word: &str) -> bool {
    let has_mixed_letters = |part: &str| {
        let letters = part.as_bytes();
        let changes = |is_of_the_kind: fn(&u8) -> bool| {
            letters.windows(2).filter(|pair| is_of_the_kind(&pair[0]) != is_of_the_kind(&pair[1])).count()
        };
        // In a name such as `CreateContainerConfigError`, several small letters follow each capital.
        letters.len() >= 16
            && (changes(u8::is_ascii_digit) >= 3 || changes(u8::is_ascii_uppercase) * 5 >= letters.len() * 2)
    };
    let is_a_json_web_token = word.starts_with("eyJ");
    let has_capitals_and_digits =
        word.contains(|it: char| it.is_ascii_uppercase()) && word.contains(|it: char| it.is_ascii_digit());
    let is_base64 = word.len() >= 32 && has_capitals_and_digits && !word.trim_end_matches('=').contains('=');
    !word.starts_with("sha256:")
        && (is_a_json_web_token || is_base64 || word.split(['-', '_', '=']).any(has_mixed_letters))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Where a secret stands in a line, as programs log it.
    const PLACES: [&str; 14] = [
        "password=SECRET",
        "db_password: SECRET",
        r#"{"apiKey":"SECRET"}"#,
        r#"msg="login {\"token\":\"SECRET\"}""#,
        "password='two SECRET'",
        "--client-secret SECRET",
        "Authorization: Bearer SECRET",
        "postgres://admin:SECRET@db:5432/app",
        "redis://:a/SECRET@cache",
        "https://hooks.example.com/SECRET",
        "https://example.com?sig=SECRET",
        r#"{"kind":"Secret","data":{"a":"x","b":"SECRET"}}"#,
        "Data:map[string]string{a: SECRET}",
        "-----BEGIN PRIVATE KEY----- SECRET",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_planted_secret_gets_through(
            before in "[a-z :=\"]{0,30}",
            place in proptest::sample::select(&PLACES[..]),
            secret in "[a-z]{3}[0-9][a-zA-Z0-9]{4,20}",
            after in "[a-z ]{0,30}",
        ) {
            let line = OutsideText::from(format!("{before}; failed {} {after}", place.replace("SECRET", &secret)));
            prop_assert!(!line.quoted().contains(&secret), "{}", line.quoted());
        }
    }

    #[test]
    fn a_token_is_masked_with_no_name_before_it() {
        let tokens = [
            "eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiJzeXN0ZW0ifQ.c2lnbmF0dXJlLTEyMzQ1Ng",
            "ghp_16C7e42F292c6912E7710c838347Ae178B4a",
            "5f4dcc3b5aa765d61d8327deb882cf99",
            "AKIA2E0A8F3B244C9986",
        ];
        for token in tokens {
            assert_eq!(OutsideText::from(format!("using {token} now")).quoted().replace("***.", ""), "using *** now");
        }
    }

    #[test]
    fn what_explains_a_fault_is_left_as_it_is() {
        for line in [
            r#"MountVolume.SetUp failed for volume "tls" : secret "guard-tls" not found"#,
            "flag provided but not defined: -enable-leader-election",
            "x509: cannot validate certificate for 10.0.0.7 because it doesn't contain any IP SANs",
            "pod guard-6d5c89b458-j7p6d: CreateContainerConfigError at 2026-12-31T06:17:23Z",
            "open /tmp/k8s-webhook-server/serving-certs/tls.crt: no such file or directory",
            "--tls-private-key-file=/certs/tls.key",
        ] {
            assert_eq!(OutsideText::from(line).quoted(), line);
        }
    }
}
