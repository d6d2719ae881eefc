//! A key-value store whose clients look keys up by READ, with no work for the server's program.
//!
//! The table is a region of fixed slots, open to reading. A client that connects is told where it is. A `put` is a
//! message, since only the server writes. A READ may catch a slot as it changes, so each has a checksum.

use std::sync::{Arc, Mutex};

use xroce::tokio::{Channel, Host};
use xroce::{Access, ErrorKind, MemoryRegion, Remote};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PORT: u16 = 7472;
/// A key lies in one of the slots of its bucket, so a lookup is one READ.
const BUCKETS: usize = 4096;
const BUCKET_BYTES: usize = 4 * SLOT_BYTES;
/// A checksum of the rest, the lengths of key and value, and those two. An empty slot is all zeros.
const SLOT_BYTES: usize = 256;
const HEADER_BYTES: usize = 6;

#[tokio::main]
async fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [interface] => serve(Host::open(interface)?).await?,
        [interface, server, key] => {
            let value = Client::connect(interface, server).await?.get(key.as_bytes()).await?;
            println!("{}", String::from_utf8_lossy(&value.ok_or("there is no such key")?));
        }
        [interface, server, key, value] => {
            Client::connect(interface, server).await?.put(key.as_bytes(), value.as_bytes()).await?;
        }
        _ => Err("usage: kv IFACE [HOST KEY [VALUE]], such as `kv lo` and `kv lo localhost colour blue`")?,
    }
    Ok(())
}

async fn serve(host: Host) -> Result {
    let table = Arc::new(Mutex::new(host.register(vec![0; BUCKETS * BUCKET_BYTES], Access::REMOTE_READ)?));
    let listener = host.listen(("::", PORT))?;
    loop {
        match listener.accept().await.and_then(Channel::new) {
            Err(error) if error.kind() == ErrorKind::Exhausted => eprintln!("a client was refused: {error}"),
            channel => drop(tokio::spawn(attend(channel?, Arc::clone(&table)))),
        }
    }
}

/// Answers each slot that the client sends with what is wrong with it, which is mostly nothing.
async fn attend(channel: Channel, table: Arc<Mutex<MemoryRegion>>) -> Result {
    let Remote { address, key } = table.lock().unwrap().remote(0);
    channel.send(&[&address.to_le_bytes()[..], &key.to_le_bytes()].concat()).await?;
    while let Some(slot) = channel.receive().await? {
        let problem = store(&table.lock().unwrap(), &slot).err();
        channel.send(problem.unwrap_or_default().as_bytes()).await?;
    }
    Ok(())
}

fn store(table: &MemoryRegion, slot: &[u8]) -> std::result::Result<(), &'static str> {
    let (key, _) = decode(slot).ok_or("the request is not a slot")?;
    let mut bucket = [0; BUCKET_BYTES];
    table.read_at(bucket_offset(key), &mut bucket);
    let place = bucket.chunks(SLOT_BYTES).position(|slot| decode(slot).is_none_or(|(held, _)| held == key));
    table.write_at(bucket_offset(key) + place.ok_or("the key's bucket is full")? * SLOT_BYTES, slot);
    Ok(())
}

struct Client {
    channel: Channel,
    table: Remote,
}

impl Client {
    async fn connect(interface: &str, server: &str) -> Result<Self> {
        let channel = Channel::new(Host::open(interface)?.connect((server, PORT)).await?)?;
        let greeting = channel.receive().await?.ok_or("the server hung up")?;
        let (address, key) = greeting.split_first_chunk().ok_or("the server is not a store")?;
        let table =
            Remote { address: u64::from_le_bytes(*address), key: u32::from_le_bytes(key.try_into()?) };
        Ok(Self { channel, table })
    }

    async fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let place = self.table.offset(bucket_offset(key) as u64);
        for _ in 0..1000 {
            let bucket = self.channel.connection().read(place, BUCKET_BYTES).await?;
            let used = bucket.chunks(SLOT_BYTES).filter(|slot| **slot != [0; SLOT_BYTES]);
            if let Some(entries) = used.map(decode).collect::<Option<Vec<_>>>() {
                return Ok(entries
                    .into_iter()
                    .find(|(held, _)| *held == key)
                    .map(|(_, value)| value.to_vec()));
            }
        }
        Err("the key's bucket never stops changing")?
    }

    async fn put(&self, key: &[u8], value: &[u8]) -> Result {
        self.channel.send(&encode(key, value).ok_or("a key and its value must fit 250 bytes")?).await?;
        let problem = self.channel.receive().await?.ok_or("the server hung up")?;
        if problem.is_empty() { Ok(()) } else { Err(String::from_utf8_lossy(&problem))? }
    }
}

fn bucket_offset(key: &[u8]) -> usize {
    crc32fast::hash(key) as usize % BUCKETS * BUCKET_BYTES
}

fn encode(key: &[u8], value: &[u8]) -> Option<[u8; SLOT_BYTES]> {
    let mut slot = [0; SLOT_BYTES];
    slot.get_mut(HEADER_BYTES..HEADER_BYTES + key.len() + value.len())?
        .copy_from_slice(&[key, value].concat());
    (slot[4], slot[5]) = (key.len() as u8, value.len() as u8);
    let checksum = crc32fast::hash(&slot[4..]);
    slot[..4].copy_from_slice(&checksum.to_le_bytes());
    Some(slot)
}

/// The key and the value, unless the slot is empty or torn.
fn decode(slot: &[u8]) -> Option<(&[u8], &[u8])> {
    let is_whole = slot.len() == SLOT_BYTES && slot[..4] == crc32fast::hash(&slot[4..]).to_le_bytes();
    let (key, rest) = is_whole.then(|| slot[HEADER_BYTES..].split_at_checked(slot[4].into()))??;
    Some((key, rest.get(..slot[5].into())?))
}
