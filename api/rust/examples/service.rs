//! A service under tokio, whose clients come, go and crash. Each client is this program again.

use std::collections::HashMap;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, io};

use tagwire::{Address, Options, PeerEvent, SharedEndpoint};

const QUESTION: u64 = 1;
const ANSWER: u64 = 2;
const CLIENTS: usize = 9;
const QUESTIONS: usize = 20;
const PATIENCE: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> io::Result<()> {
    let endpoint = SharedEndpoint::new(Options::new().open()?)?;
    match env::var("SERVER") {
        Ok(address) => ask(&endpoint, &address.parse()?, env::var("CRASH").is_ok()).await?,
        Err(_) => serve(&endpoint).await?,
    }
    Ok(endpoint.close().await?)
}

/// Answers in capitals until every client has gone.
async fn serve(endpoint: &SharedEndpoint) -> io::Result<()> {
    let mut questions = endpoint.incoming::<String>(None, QUESTION);
    let mut events = endpoint.events();
    let address = endpoint.with(|it| it.address()).to_string();
    let mut clients = Vec::new();
    for number in 0..CLIENTS {
        let mut client = Command::new(env::current_exe()?);
        client.envs((number % 3 == 0).then_some(("CRASH", "yes")));
        clients.push(client.env("SERVER", &address).spawn()?);
    }

    let (mut answered, mut left, mut crashed) = (HashMap::new(), 0, 0);
    while left + crashed < CLIENTS {
        // Whichever branch loses is dropped, and loses nothing.
        tokio::select! {
            Some(question) = questions.next() => {
                let Ok((status, text)) = question else { continue }; // It was not text.
                *answered.entry(status.source).or_insert(0) += 1;
                let answer = endpoint.send(status.source, ANSWER, text.to_uppercase());
                tokio::spawn(tokio::time::timeout(PATIENCE, answer.withdraw_on_drop()));
            }
            Some(event) = events.next() => {
                match event {
                    PeerEvent::Closed(_) => left += 1,
                    PeerEvent::Lost(..) => crashed += 1,
                    _ => continue,
                }
                assert_eq!(answered.remove(&event.peer()), Some(QUESTIONS));
                endpoint.remove_peer(event.peer());
            }
        }
    }
    let statuses = clients.iter_mut().map(|client| client.wait());
    let successes = statuses.filter(|it| it.as_ref().is_ok_and(|it| it.success()));
    assert_eq!(successes.count(), left);
    println!("{left} clients left and {crashed} crashed");
    Ok(())
}

async fn ask(endpoint: &SharedEndpoint, server: &Address, crashes: bool) -> io::Result<()> {
    let server = endpoint.with(|it| it.add_peer(server))?;
    for length in 0..QUESTIONS {
        let words = "ab".repeat(1 << length);
        endpoint.send(server, QUESTION, words).await?;
        let answer = endpoint.recv_whole::<String>(server, ANSWER);
        let (_, capitals) = tokio::time::timeout(PATIENCE, answer).await??;
        assert!(capitals == "AB".repeat(1 << length));
    }
    if crashes {
        // It leaves a long message behind that nobody will ever receive.
        drop(endpoint.send(server, 99, vec![0u8; 4 << 20]));
        process::exit(3);
    }
    Ok(())
}
