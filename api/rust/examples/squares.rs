//! Under tokio, every rank answers questions in one task while a hundred others ask the next rank.

use tagwire::{Error, Job, Peer, Result, SharedEndpoint};

const QUESTIONS: u64 = 100;
/// An answer has its question for a tag.
const QUESTION: u64 = u64::MAX;

fn main() -> Result<()> {
    let (endpoint, ranks) = Job::from_env()?.into_parts();
    let endpoint = SharedEndpoint::new(endpoint)?;
    let next = ranks.peer((ranks.rank() + 1) % ranks.size());

    let runtime = tokio::runtime::Runtime::new().expect("tokio starts");
    let server = runtime.spawn(answer(endpoint.clone()));
    let ask = |number| runtime.spawn(ask(endpoint.clone(), next, number));
    let clients: Vec<_> = (1..=QUESTIONS).map(ask).collect();
    let sum = runtime.block_on(async {
        let mut sum = 0;
        for client in clients {
            sum += client.await.expect("no task panics")?;
        }
        server.await.expect("no task panics")?;
        Ok::<u64, Error>(sum)
    })?;
    println!(
        "rank {}: the first {QUESTIONS} squares add up to {sum}",
        ranks.rank()
    );
    Ok(())
}

async fn ask(endpoint: SharedEndpoint, peer: Peer, number: u64) -> Result<u64> {
    let answer = endpoint.recv(peer, number, Box::new(0u64));
    endpoint.send(peer, QUESTION, number).await?;
    Ok(*answer.await?.1)
}

async fn answer(endpoint: SharedEndpoint) -> Result<()> {
    for _ in 0..QUESTIONS {
        let (status, number) = endpoint.recv(None, QUESTION, Box::new(0u64)).await?;
        endpoint.send(status.source, *number, number.pow(2)).await?;
    }
    Ok(())
}
