//! The verdict that Go's `crypto/x509`, and so the apiserver, gives on a server's certificates.
//!
//! rustls cannot give it. It ignores the dates and the flags of a root, and refuses much that Go
//! accepts, such as a leaf that is marked as an authority. What cannot be decided here is untested.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use rustls::pki_types::CertificateDer;
use x509_parser::{
    certificate::X509Certificate,
    error::X509Error,
    extensions::{GeneralName, GeneralSubtree, ParsedExtension},
    public_key::PublicKey,
    x509::X509Version,
};

use self::CertificateVerdict::{Invalid, Untested, Valid};
use crate::model::{CertificateFault, CertificateVerdict, Validity};

/// Go gives up after as many signatures.
const MOST_SIGNATURES: usize = 100;
/// MD2, MD5 and SHA-1 with RSA, and SHA-1 with ECDSA.
const INSECURE_SIGNATURES: [&str; 5] =
    ["1.2.840.113549.1.1.2", "1.2.840.113549.1.1.4", "1.2.840.113549.1.1.5", "1.3.14.3.2.29", "1.2.840.10045.4.1"];

type Certificate<'a> = X509Certificate<'a>;
/// The error is the verdict.
type Checked = Result<(), CertificateVerdict>;

/// `shown` is what the server sent, leaf first. `name` is the host name or address that was asked for.
pub fn verify(shown: &[CertificateDer], roots: &[CertificateDer], name: &str, now: SystemTime) -> CertificateVerdict {
    let roots = Vec::from_iter(roots.iter().filter_map(parse));
    if roots.is_empty() {
        return Invalid(CertificateFault::BadBundle);
    }
    let shown: Option<Vec<_>> = shown.iter().map(parse).collect();
    let Some((leaf, intermediates)) = shown.as_deref().and_then(<[_]>::split_first) else {
        return Untested("a certificate that the server sent cannot be read".into());
    };
    let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
    let mut search = ChainSearch { roots: &roots, intermediates, now, signatures_left: MOST_SIGNATURES };
    match check_leaf(leaf, name, now) {
        Err(verdict) => verdict,
        Ok(()) if roots.iter().any(|root| root.as_raw() == leaf.as_raw()) => search.conclude(&[leaf]),
        Ok(()) => search.extend(&[leaf]),
    }
}

fn parse<'a>(der: &'a CertificateDer) -> Option<Certificate<'a>> {
    x509_parser::parse_x509_certificate(der).ok().map(|(_, parsed)| parsed)
}

fn require(holds: bool, otherwise: &str) -> Checked {
    if holds { Ok(()) } else { Err(Invalid(CertificateFault::Other(otherwise.into()))) }
}

fn extensions<'a>(certificate: &'a Certificate) -> impl Iterator<Item = &'a ParsedExtension<'a>> {
    certificate.extensions().iter().map(|extension| extension.parsed_extension())
}

fn alternative_names<'a>(certificate: &'a Certificate) -> impl Iterator<Item = &'a GeneralName<'a>> {
    extensions(certificate).flat_map(|extension| match extension {
        ParsedExtension::SubjectAlternativeName(names) => &names.general_names[..],
        _ => &[],
    })
}

fn rsa_bits(certificate: &Certificate) -> Option<usize> {
    match certificate.public_key().parsed() {
        Ok(PublicKey::RSA(key)) => Some(key.modulus.iter().skip_while(|byte| **byte == 0).count() * 8),
        _ => None,
    }
}

fn check_leaf(leaf: &Certificate, name: &str, now: i64) -> Checked {
    check_extensions(leaf)?;
    if now > leaf.validity().not_after.timestamp() {
        return Err(Invalid(CertificateFault::Expired));
    }
    if now < leaf.validity().not_before.timestamp() {
        return Err(Invalid(CertificateFault::NotYetValid));
    }
    if !alternative_names(leaf).any(|own| is_name_for(own, name)) {
        return Err(Invalid(CertificateFault::WrongName));
    }
    Ok(())
}

fn is_name_for(own: &GeneralName, name: &str) -> bool {
    match (own, name.parse::<IpAddr>()) {
        (GeneralName::IPAddress(bytes), Ok(ip)) => match ip.to_canonical() {
            IpAddr::V4(ip) => *bytes == ip.octets() || *bytes == ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => *bytes == ip.octets(),
        },
        (GeneralName::DNSName(pattern), Err(_)) => {
            let name = name.trim_end_matches('.');
            match pattern.strip_prefix("*.").zip(name.split_once('.')) {
                Some((domain, (_, own_domain))) => domain.eq_ignore_ascii_case(own_domain),
                None => pattern.eq_ignore_ascii_case(name),
            }
        }
        _ => false,
    }
}

fn check_extensions(certificate: &Certificate) -> Checked {
    require(certificate.extensions_map().is_ok(), "a certificate of its chain has an extension twice")?;
    // Go has refused these since 1.23, unless the program asks for the old behaviour.
    if certificate.raw_serial().first().is_some_and(|byte| *byte >= 0x80) {
        return Err(Untested("a serial number is negative, which only older apiservers accept".into()));
    }
    for extension in certificate.extensions() {
        match extension.parsed_extension() {
            ParsedExtension::ParseError { .. } => return Err(Untested("an extension cannot be read".into())),
            ParsedExtension::PolicyConstraints(_)
            | ParsedExtension::PolicyMappings(_)
            | ParsedExtension::InhibitAnyPolicy(_) => {
                return Err(Untested("its chain has policy constraints".into()));
            }
            ParsedExtension::KeyUsage(_)
            | ParsedExtension::ExtendedKeyUsage(_)
            | ParsedExtension::BasicConstraints(_)
            | ParsedExtension::SubjectAlternativeName(_)
            | ParsedExtension::NameConstraints(_)
            | ParsedExtension::CRLDistributionPoints(_)
            | ParsedExtension::CertificatePolicies(_) => {}
            _ => require(
                !extension.critical,
                "a certificate of its chain has a critical extension that Go does not know",
            )?,
        }
    }
    Ok(())
}

/// Looks for a way from the leaf to a root. There may be several, as while an authority is replaced.
struct ChainSearch<'a> {
    roots: &'a [Certificate<'a>],
    intermediates: &'a [Certificate<'a>],
    now: i64,
    signatures_left: usize,
}

impl<'a> ChainSearch<'a> {
    /// The best verdict of all the chains that begin with this one.
    fn extend(&mut self, chain: &[&'a Certificate<'a>]) -> CertificateVerdict {
        let mut verdicts = Vec::new();
        let roots = self.roots.iter().map(|root| (root, true));
        for (issuer, is_root) in roots.chain(self.intermediates.iter().map(|it| (it, false))) {
            let is_used = chain.iter().any(|used| used.as_raw() == issuer.as_raw());
            if is_used || chain.last().is_none_or(|last| last.issuer().as_raw() != issuer.subject().as_raw()) {
                continue;
            }
            let Some(left) = self.signatures_left.checked_sub(1) else { break };
            self.signatures_left = left;
            let longer = [chain, &[issuer]].concat();
            let signed = check_signature(chain[chain.len() - 1], issuer);
            let rest = match self.check_issuer(issuer, is_root, chain) {
                Err(verdict) => verdict,
                Ok(()) if is_root => self.conclude(&longer),
                Ok(()) => self.extend(&longer),
            };
            verdicts.push(match signed {
                // Whether or not the signature holds, the chain is broken further up.
                Err(Untested(_)) if matches!(rest, Invalid(_)) => rest,
                Err(verdict) => verdict,
                Ok(()) => rest,
            });
        }
        let rank = |verdict: &CertificateVerdict| match verdict {
            Valid(validity) => (3, validity.left),
            Untested(_) | CertificateVerdict::NotNeeded => (2, Duration::ZERO),
            Invalid(fault) => (u8::from(*fault != CertificateFault::WrongAuthority), Duration::ZERO),
        };
        verdicts.into_iter().max_by_key(rank).unwrap_or(Invalid(CertificateFault::WrongAuthority))
    }

    /// `below` is the chain from the leaf up to the certificate that it signed.
    fn check_issuer(&self, issuer: &Certificate, is_root: bool, below: &[&Certificate]) -> Checked {
        let constraints = issuer.basic_constraints().ok().flatten().map(|extension| extension.value);
        let is_authority = constraints.map_or(is_root && issuer.version() != X509Version::V3, |it| it.ca);
        require(is_authority, "its issuer is not marked as an authority")?;
        let usage = issuer.key_usage().ok().flatten().map(|extension| extension.value);
        require(
            usage.is_none_or(|it| it.flags == 0 || it.key_cert_sign()),
            "its issuer's key may not sign certificates",
        )?;
        check_extensions(issuer)?;
        if self.now > issuer.validity().not_after.timestamp() {
            return Err(Invalid(CertificateFault::AuthorityExpired { in_bundle: is_root }));
        }
        if self.now < issuer.validity().not_before.timestamp() {
            return Err(Invalid(CertificateFault::AuthorityNotYetValid));
        }
        let longest = constraints.and_then(|it| it.path_len_constraint);
        require(
            longest.is_none_or(|longest| below.len() - 1 <= longest as usize),
            "its chain is longer than an authority allows",
        )?;
        for extension in extensions(issuer) {
            if let ParsedExtension::NameConstraints(limits) = extension {
                let (permitted, excluded) = (limits.permitted_subtrees.as_deref(), limits.excluded_subtrees.as_deref());
                check_names(below, permitted.unwrap_or_default(), excluded.unwrap_or_default())?;
            }
        }
        Ok(())
    }

    /// For a chain that ends in a root. It is valid for as long as all its certificates are.
    fn conclude(&self, chain: &[&Certificate]) -> CertificateVerdict {
        let may_serve = |certificate: &&Certificate| {
            let usages = certificate.extended_key_usage().ok().flatten();
            usages.is_none_or(|usages| usages.value.server_auth || usages.value.any)
        };
        if let Err(verdict) =
            require(chain.iter().all(may_serve), "it, or its issuer, is not for server authentication")
        {
            return verdict;
        }
        if chain.iter().any(|certificate| rsa_bits(certificate).is_some_and(|bits| bits < 1024)) {
            return Untested("an RSA key has under 1,024 bits, which only older apiservers accept".into());
        }
        let seconds = |span: i64| Duration::from_secs(span.max(0) as u64);
        let validity = |(level, certificate): (usize, &&Certificate)| {
            let (from, until) =
                (certificate.validity().not_before.timestamp(), certificate.validity().not_after.timestamp());
            Validity { left: seconds(until - self.now), whole: seconds(until - from), is_an_authoritys: level > 0 }
        };
        Valid(chain.iter().enumerate().map(validity).min_by_key(|validity| validity.left).expect("it has a leaf"))
    }
}

fn check_signature(certificate: &Certificate, issuer: &Certificate) -> Checked {
    let algorithm = certificate.signature_algorithm.algorithm.to_id_string();
    require(
        !INSECURE_SIGNATURES.contains(&algorithm.as_str()),
        "a certificate of its chain is signed with SHA-1 or MD5",
    )?;
    let has_usual_key = rsa_bits(issuer).is_none_or(|bits| (2048..=8192).contains(&bits));
    match certificate.verify_signature(Some(issuer.public_key())) {
        Ok(()) => Ok(()),
        Err(X509Error::SignatureVerificationError) if has_usual_key => Err(Invalid(CertificateFault::WrongAuthority)),
        Err(_) => Err(Untested("hookwatch cannot verify its kind of signature".into())),
    }
}

/// Go holds every name in the chain to an authority's constraints, and not only the one that was asked for.
fn check_names(chain: &[&Certificate], permitted: &[GeneralSubtree], excluded: &[GeneralSubtree]) -> Checked {
    if permitted
        .iter()
        .chain(excluded)
        .any(|it| !matches!(it.base, GeneralName::DNSName(_) | GeneralName::IPAddress(_)))
    {
        return Err(Untested("an authority constrains names other than hosts and addresses".into()));
    }
    for name in chain.iter().flat_map(|certificate| alternative_names(certificate)) {
        let results =
            |limits: &[GeneralSubtree]| Vec::from_iter(limits.iter().filter_map(|it| is_within(name, &it.base)));
        let permits = results(permitted);
        let is_allowed = (permits.is_empty() || permits.contains(&true)) && !results(excluded).contains(&true);
        require(is_allowed, "it has a name that an authority's constraints forbid")?;
    }
    Ok(())
}

/// `None` if the constraint is for another kind of name.
fn is_within(name: &GeneralName, constraint: &GeneralName) -> Option<bool> {
    match (name, constraint) {
        (GeneralName::DNSName(name), GeneralName::DNSName(domain)) => {
            let (name, domain) = (name.to_ascii_lowercase(), domain.to_ascii_lowercase());
            Some(domain.is_empty() || name == domain || name.ends_with(&format!(".{}", domain.trim_start_matches('.'))))
        }
        (GeneralName::IPAddress(address), GeneralName::IPAddress(range)) => {
            let (network, mask) = range.split_at(range.len() / 2);
            let mut bytes = address.iter().zip(network).zip(mask);
            Some(address.len() == network.len() && bytes.all(|((own, network), mask)| own & mask == network & mask))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The scenario `certificates` compares all else with Go itself.
    #[test]
    fn a_wildcard_stands_for_one_whole_label() {
        let table = [("*.b.svc", true), ("A.B.svc", true), ("*.svc", false), ("a*.b.svc", false), ("*.a.b.svc", false)];
        for (pattern, matches) in table {
            assert_eq!(is_name_for(&GeneralName::DNSName(pattern), "a.b.svc"), matches, "{pattern}");
        }
    }
}
