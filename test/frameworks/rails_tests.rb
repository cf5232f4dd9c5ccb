# An application's tests, with the fixtures that test_rails.py writes.
require "minitest/autorun"

class BlogTest < ActiveSupport::TestCase
  include ActiveRecord::TestFixtures

  respond_to?(:fixture_paths=) ? self.fixture_paths = ["fixtures"] : self.fixture_path = "fixtures"
  fixtures :all
end

# Each test changes every kind of counter, so whichever runs second sees any leak.
module StartsClean
  def self.included(tests)
    2.times { |number| tests.test("starts clean #{number}") { check_and_change } }
  end

  def check_and_change
    hello = posts(:hello)
    assert_equal [[hello.id, 2, 7]], CommentCount.pluck(:post_id, :total, :likes)
    assert_nil Counters.run("SELECT * FROM sc_health WHERE problem IS NOT NULL")
    assert_equal 40, hello.post_view.hits
    assert_equal 0, Counters.total("page:/home")
    assert_not Counters.take("seat")
    assert Counters.allow?("export:7", 1, 1.day)

    hello.comments.create!(likes: 1)
    PostView.create!(post_id: hello.id)
    Counters.increment("page:/home")
    Counters.run("SELECT sc_stock_add('seat', 1)")
    assert_equal [3, 41], [CommentCount.find(hello.id).total, PostView.find(hello.id).hits]
  end
end

class TransactionalTest < BlogTest
  include StartsClean
end

class CommittingTest < BlogTest
  include StartsClean

  self.use_transactional_tests = false
  class_eval File.read("test/system/blog_test.rb")
end
