# What Rails would do around docs/rails.md's files: configure Active Record, run the
# initializers, and load the models.  The current directory is the application.
require "active_record"
require "active_support/all"
require "erb"
require "yaml"

Tasks = ActiveRecord::Tasks::DatabaseTasks
Settings = ActiveRecord.respond_to?(:schema_format) ? ActiveRecord : ActiveRecord::Base # 7.0 moved them

application = Struct.new(:config).new(Struct.new(:active_record).new(Settings))
application.instance_eval(File.read("config/application.rb"))
Dir["./config/initializers/*.rb"].each { |file| require file }

ActiveRecord::Base.configurations = YAML.safe_load(ERB.new(File.read("config/database.yml")).result)
ActiveRecord::Base.establish_connection(:test)
ActiveRecord::Migration.verbose = false
Tasks.env = "test"
Tasks.root = Dir.pwd
Tasks.db_dir = "db"

class ApplicationRecord < ActiveRecord::Base
  self.abstract_class = true
end

Dir["./app/models/*.rb"].each { |file| autoload File.basename(file, ".rb").camelize, file }

def migrate(version = nil)
  pool = ApplicationRecord.connection_pool
  (pool.respond_to?(:migration_context) ? pool : pool.connection).migration_context.migrate(version)
end

def dump_schema = Tasks.dump_schema(ApplicationRecord.connection_db_config, Settings.schema_format)

def load_schema = Tasks.load_schema(ApplicationRecord.connection_db_config, Settings.schema_format)

# Rails turns the query cache on for each request and job.
def request(&block) = ApplicationRecord.cache(&block)

def check(actual, expected)
  raise "expected #{expected.inspect}, got #{actual.inspect}" unless actual.eql?(expected)
end

def check_raises(message)
  yield
rescue StandardError => e
  raise unless e.message.include?(message)
else
  raise "expected an error with #{message.inspect}"
end
