use crate::support::*;

#[tokio::test]
async fn lockout_starts_with_the_last_charge_and_attempts_do_not_extend_it() {
    on_each_store(async |limiter, clock| {
        for algorithm in ALGORITHMS {
            let rule = holding(5, "s", algorithm).with_lockout(ms(900_000)).unwrap();
            assert_eq!(passing(&limiter, &rule, "alice", 5).await, 5);
            clock.advance(ms(600_000));
            assert_eq!(
                limiter.check(&rule, "alice").await.unwrap().retry_after(),
                Some(ms(300_000))
            );
            clock.advance(ms(299_999));
            assert_eq!(passing(&limiter, &rule, "alice", 3).await, 0);
            clock.advance(ms(1));
            assert_eq!(passing(&limiter, &rule, "alice", 40).await, 5, "{algorithm}");
        }
    })
    .await;
}

#[tokio::test]
async fn refunding_the_last_attempt_lifts_its_lockout_but_not_a_block() {
    on_each_store(async |limiter, _| {
        let rule = rule("5/15m sliding-log").with_lockout(ms(900_000)).unwrap();
        let attempts = burst(&limiter, &rule, "alice", 5).await;
        limiter.refund(&attempts[4]).await.unwrap();
        assert_eq!(passing(&limiter, &rule, "alice", 5).await, 1);

        limiter.block(&rule, "alice", ms(5_000)).await.unwrap();
        limiter.refund(&attempts[3]).await.unwrap();
        assert_eq!(limiter.check(&rule, "alice").await.unwrap().retry_after(), Some(ms(5_000)));
        limiter.reset(&rule, "alice").await.unwrap();
        assert_eq!(left(&limiter, &rule, "alice").await, 5);
    })
    .await;
}

#[tokio::test]
async fn block_is_never_shortened_and_needs_a_blockable_rule() {
    on_each_store(async |limiter, clock| {
        let vendor = rule("100/s").blockable().unwrap();
        for span in [3_000, 1_000, 0] {
            limiter.block(&vendor, "vendor", ms(span)).await.unwrap();
        }
        assert_eq!(limiter.check(&vendor, "vendor").await.unwrap().retry_after(), Some(ms(3_000)));
        clock.advance(ms(3_000));
        assert_eq!(passing(&limiter, &vendor, "vendor", 101).await, 100);

        let error = limiter.block(&rule("100/s"), "vendor", ms(1)).await.unwrap_err();
        assert!(error.to_string().contains("Rule::blockable"), "{error}");
        let error = limiter.block(&vendor, "vendor", std::time::Duration::MAX).await.unwrap_err();
        assert!(error.to_string().contains("366 days"), "{error}");
    })
    .await;
}
