//! The operator's key, from which each job's secret follows.

use std::error::Error;
use std::time::Duration;

use hmac::{Hmac, KeyInit};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};
use sha2::Sha256;
use tokio::time::sleep;

use crate::names::SECRET_KEY;

const KEY_BYTES: usize = 32;
const PAUSE: Duration = Duration::from_secs(2);

/// Waits for the Secret of this name, in the client's own namespace, and makes it if there is none.
pub async fn obtain(client: &Client, name: &str) -> Hmac<Sha256> {
    loop {
        match read_or_make(&Api::default_namespaced(client.clone()), name).await {
            Ok(key) => return key,
            Err(error) => tracing::warn!("cannot read or make the Secret {name}: {error}"),
        }
        sleep(PAUSE).await;
    }
}

async fn read_or_make(secrets: &Api<Secret>, name: &str) -> Result<Hmac<Sha256>, Box<dyn Error>> {
    let secret = match secrets.get_opt(name).await? {
        Some(secret) => secret,
        None => {
            let mut random = vec![0; KEY_BYTES];
            getrandom::fill(&mut random).map_err(|error| error.to_string())?;
            let mut secret =
                Secret { data: Some([(SECRET_KEY.into(), ByteString(random))].into()), ..Secret::default() };
            secret.metadata.name = Some(name.to_owned());
            secrets.create(&Default::default(), &secret).await?
        }
    };
    let key = secret.data.unwrap_or_default().remove(SECRET_KEY).filter(|key| key.0.len() >= KEY_BYTES);
    Ok(Hmac::new_from_slice(&key.ok_or("it holds no key: delete it")?.0)?)
}
