//! Both ends of a link prove that they know the job's secret, without showing it.
//!
//! ```text
//! both      greeting, a fresh nonce
//! dialer    generation, link, HMAC("dial", both nonces, generation, link)
//! listener  HMAC("accept", the same)
//! ```

use std::io::{self, Read, Write};

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use shardkeep_core::Rank;
use shardkeep_protocol::frame::{self, MAX_HELLO_BYTES};

const NAME: [u8; 4] = *b"shkr";

/// Rises with any change to what sidecars tell each other.
const VERSION: u32 = 5;

type Nonce = [u8; 32];

/// What a link carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Channel {
    /// What pods tell each other about attempts. Its ends are pods, not ranks.
    Group,
    /// The messages by which the managers of this attempt agree. They never wait behind weights.
    Control(u64),
    /// The weights and gradients of this attempt.
    Data(u64),
    /// The same as `Group`, among the pods that are left while so many are missing.
    Survivors(usize),
}

/// A link, as one of its ends sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LinkId {
    /// The rank at this end.
    pub local: Rank,
    /// The rank at the other.
    pub remote: Rank,
    /// What it carries.
    pub channel: Channel,
}

/// What makes a sidecar part of a job.
#[derive(Clone)]
pub(crate) struct Credentials {
    /// The job's secret.
    pub secret: Vec<u8>,
    /// The generation of the roster.
    pub generation: u64,
}

impl Credentials {
    pub(crate) fn dial(&self, stream: &mut (impl Read + Write), link: LinkId) -> io::Result<()> {
        let (ours, theirs) = swap_nonces(stream)?;
        let proof = |side| self.proof(side, [ours, theirs], self.generation, link);
        frame::write(stream, &(self.generation, link, proof("dial")?.finalize().into_bytes().as_slice()))?;
        let answer: Vec<u8> = frame::read(stream, MAX_HELLO_BYTES)
            .map_err(|error| refused(format!("it refused this job's secret or generation ({error})")))?;
        proof("accept")?
            .verify_slice(&answer)
            .map_err(|_| refused("it does not know this job's secret".into()))
    }

    /// Returns the link as this end sees it.
    pub(crate) fn accept(&self, stream: &mut (impl Read + Write)) -> io::Result<LinkId> {
        let (ours, theirs) = swap_nonces(stream)?;
        let (generation, link, claim): (u64, LinkId, Vec<u8>) = frame::read(stream, MAX_HELLO_BYTES)?;
        let proof = |side| self.proof(side, [theirs, ours], generation, link);
        proof("dial")?
            .verify_slice(&claim)
            .map_err(|_| refused("it does not know this job's secret".into()))?;
        if generation != self.generation {
            return Err(refused(format!("it is of generation {generation}, not {}", self.generation)));
        }
        frame::write(stream, &proof("accept")?.finalize().into_bytes().as_slice())?;
        Ok(LinkId { local: link.remote, remote: link.local, channel: link.channel })
    }

    /// Tells this job from all others, and says nothing of its secret.
    pub(crate) fn job_name(&self) -> String {
        let digest = Sha256::new().chain_update("job name").chain_update(&self.secret).finalize();
        digest[..6].iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn proof(
        &self,
        side: &str,
        nonces: [Nonce; 2],
        generation: u64,
        link: LinkId,
    ) -> io::Result<Hmac<Sha256>> {
        let mut transcript = Vec::new();
        frame::write(&mut transcript, &(side, nonces, generation, link))?;
        Ok(Mac::chain_update(Hmac::new_from_slice(&self.secret).map_err(io::Error::other)?, transcript))
    }
}

fn swap_nonces(stream: &mut (impl Read + Write)) -> io::Result<(Nonce, Nonce)> {
    frame::greet(stream, NAME, VERSION)?;
    let mut ours = Nonce::default();
    getrandom::fill(&mut ours).map_err(io::Error::other)?;
    frame::write(stream, &ours)?;
    Ok((ours, frame::read(stream, MAX_HELLO_BYTES)?))
}

fn refused(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, message)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    const LINK: LinkId = LinkId { local: 3, remote: 1, channel: Channel::Data(0) };

    fn shake(secret: &[u8], generation: u64) -> (io::Result<()>, io::Result<LinkId>) {
        let (mut dialer, mut listener) = UnixStream::pair().unwrap();
        let job = Credentials { secret: b"the secret".into(), generation: 2 };
        let accepted = std::thread::spawn(move || job.accept(&mut listener));
        (Credentials { secret: secret.into(), generation }.dial(&mut dialer, LINK), accepted.join().unwrap())
    }

    #[test]
    fn a_member_is_accepted() {
        let (dialed, accepted) = shake(b"the secret", 2);
        dialed.unwrap();
        assert_eq!(accepted.unwrap(), LinkId { local: 1, remote: 3, channel: Channel::Data(0) });
    }

    #[test]
    fn a_wrong_secret_or_an_old_generation_is_refused() {
        for (secret, generation, cause) in
            [(&b"a guess"[..], 2, "secret"), (b"the secret", 1, "generation 1, not 2")]
        {
            let (dialed, accepted) = shake(secret, generation);
            assert!(dialed.is_err());
            assert!(accepted.unwrap_err().to_string().contains(cause));
        }
    }

    #[test]
    fn a_listener_that_only_echoes_the_proof_is_refused() {
        let (mut dialer, mut listener) = UnixStream::pair().unwrap();
        std::thread::spawn(move || {
            swap_nonces(&mut listener).unwrap();
            let (_, _, proof): (u64, LinkId, Vec<u8>) = frame::read(&mut listener, MAX_HELLO_BYTES).unwrap();
            frame::write(&mut listener, &proof).unwrap();
        });
        let error =
            Credentials { secret: b"the secret".into(), generation: 2 }.dial(&mut dialer, LINK).unwrap_err();
        assert_eq!(error.to_string(), "it does not know this job's secret");
    }
}
